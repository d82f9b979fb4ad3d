"""The audit for code without a study: loaders, tables without `available_at`, and pytest."""
