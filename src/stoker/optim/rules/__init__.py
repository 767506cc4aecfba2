"""Stoker's own update rules. Each file holds one, and registers it under the name that `optimizer.kind` takes."""
