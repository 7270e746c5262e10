"""What gpumon's processes say and store. Workers import ``metrics``, so this imports nothing."""
