"""Check live sources, and score issued forecasts against the backtest."""
