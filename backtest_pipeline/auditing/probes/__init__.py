"""Perturbed copies of a source: changed values, deleted rows and synthetic rows."""
