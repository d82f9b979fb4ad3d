"""Read, parse and validate sources, and assign each row its availability time."""
