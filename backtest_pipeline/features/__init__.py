"""Feature construction and scaling: lags, calendar terms and covariates."""
