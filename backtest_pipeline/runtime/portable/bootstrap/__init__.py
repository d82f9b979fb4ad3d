"""This directory is on the `sys.path` of a model's own interpreter."""
