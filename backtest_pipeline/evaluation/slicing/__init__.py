"""Metrics on slices of the scored forecasts."""
