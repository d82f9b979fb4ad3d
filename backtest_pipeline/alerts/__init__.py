"""Queue alerts for failed checks, and deliver them to receivers."""
