"""Icons and the style sheet, shipped as ``gpumon.resources``."""
