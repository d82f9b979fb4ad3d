"""Processes, environments and access tracing. Nothing here knows about a study."""
