"""``gpumon serve``: the far end of an ssh link."""
