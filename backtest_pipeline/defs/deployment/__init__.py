"""The Dagster instance, code location and services behind `backtest run` and `backtest ui`."""
