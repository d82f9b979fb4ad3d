"""Read a script or notebook, and run it."""
