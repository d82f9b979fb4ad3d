"""Fit scikit-learn-compatible estimators on feature rows."""
