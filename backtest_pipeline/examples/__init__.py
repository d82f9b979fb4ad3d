"""Generated example studies."""
