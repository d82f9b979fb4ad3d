"""Issue forecasts: route each series to a model, validate, publish and replay."""
