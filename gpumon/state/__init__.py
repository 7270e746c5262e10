"""A run's events, folded into typed parts."""
