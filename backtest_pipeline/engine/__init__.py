"""Forecasts and verdicts for a study's origins."""
