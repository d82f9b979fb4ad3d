"""The output directory and its file formats."""
