"""Record the files, programs and variables that user code accesses."""
