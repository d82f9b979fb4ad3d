"""Find and import the user code that a study references."""
