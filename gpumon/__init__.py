"""The API for tuning specs: ``@gpumon.kernel`` and ``gpumon.Case``.

These two and ``gpumon.reproduce.reproduce`` are the whole Python interface. Every other module is
private and may change.
"""

from gpumon.spec import Case, kernel

__all__ = ["Case", "kernel"]
