"""What was known when: the archive of versions, its snapshots and labels."""
