"""Sampling the host, the processes and the GPUs."""
