"""gpumon in Python: ``kernel`` and ``Case`` for specs, ``record`` for a tuner of your own, and
``load`` to read a run.

These and ``gpumon.reproduce.reproduce`` are the whole Python interface. Every other module is
private and may change.
"""

TYPE_CHECKING = False  # every command imports this module first, so it imports nothing
if TYPE_CHECKING:
    from gpumon.loading import load
    from gpumon.recording import record
    from gpumon.spec import Case, kernel

__all__ = ["Case", "kernel", "load", "record"]
_MODULES = {"Case": "spec", "kernel": "spec", "load": "loading", "record": "recording"}

if not TYPE_CHECKING:  # or a type checker would pass any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'gpumon' has no attribute {name!r}")
        return getattr(__import__(f"gpumon.{_MODULES[name]}", fromlist=[name]), name)
