"""Durations, periods, horizons and origins."""
