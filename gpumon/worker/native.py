"""C libraries that a worker calls for each candidate."""

import _ctypes
import ctypes
import functools
import os


@functools.cache
def loaded_library(name: str | None = None) -> ctypes.CDLL:
    """Raises OSError unless the process has it already. With no name, all that it has.

    Each ``CDLL``, even one that fails, leaves a class behind, which a census would count.
    """
    return ctypes.CDLL(name, handle=_ctypes.dlopen(name, os.RTLD_NOLOAD))  # type: ignore[arg-type]
