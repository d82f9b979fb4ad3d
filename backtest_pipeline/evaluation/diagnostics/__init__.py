"""Stationarity, drift, feature importance and the slices where a model is weak."""
