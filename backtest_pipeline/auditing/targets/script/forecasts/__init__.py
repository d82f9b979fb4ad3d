"""The forecasts in a script's output: their columns, origins and changes between runs."""
