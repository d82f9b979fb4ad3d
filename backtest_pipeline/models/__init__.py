"""Model kinds, prediction intervals and model identities."""
