"""Presentation of results: the terminal, charts and the HTML report."""
