"""The page of one run, and of two that are compared."""
