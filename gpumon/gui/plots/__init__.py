"""Memory and kernel times, on one time axis."""
