"""Run work in parallel in other processes, isolated from exits, crashes and hangs."""
