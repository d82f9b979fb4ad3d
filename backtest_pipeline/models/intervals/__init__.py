"""Prediction intervals: a model's own quantiles, or conformal ones."""
