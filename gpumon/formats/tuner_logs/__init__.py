"""Trials and steps from what Inductor, Triton and tinygrad print."""
