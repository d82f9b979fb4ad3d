"""One module per model kind, with its settings and forecaster. All are discovered automatically."""
