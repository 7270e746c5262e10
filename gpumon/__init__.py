"""The API for tuning specs: ``@gpumon.kernel`` and ``gpumon.Case``.

These two and ``gpumon.reproduce.reproduce`` are the whole Python interface. Every other module is
private and may change.
"""

TYPE_CHECKING = False  # every command imports this module first, so it imports nothing
if TYPE_CHECKING:
    from gpumon.spec import Case, kernel

__all__ = ["Case", "kernel"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'gpumon' has no attribute {name!r}")
    from gpumon import spec

    return getattr(spec, name)
