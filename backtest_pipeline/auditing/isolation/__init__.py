"""Run user code in a new process, and record what it accesses."""
