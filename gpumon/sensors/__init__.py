"""Readings of the host and its GPUs."""
