"""Infer a study from a user's file or frame."""
