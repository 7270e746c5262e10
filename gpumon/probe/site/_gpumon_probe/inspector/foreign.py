"""Lets memray see a ``malloc`` that is called through ctypes.

memray hooks calls where they are linked, but ctypes holds the function's own address. So that is
changed to the address of memray's hook, which only passes the call on once tracing has stopped.
"""

from __future__ import annotations

import ctypes
import re
import struct
from typing import Any

from . import census

_HOOK = re.compile(
    rb"_ZN6memray9intercept\d+"
    rb"(malloc|calloc|realloc|free|posix_memalign|aligned_alloc|memalign|mmap|munmap)E\w+\0"
)
_SYMBOL_TABLE = 2


def _address(function: Any) -> ctypes.c_void_p:
    """A view of the one that it calls, which keeps it alive."""
    return ctypes.c_void_p.from_buffer(function)


def _hooks(extension: str) -> dict[str, int]:
    """They are not exported, so the file's symbol table is read. A stripped one gives none."""
    with open(extension, "rb") as file:
        elf = file.read()
    start, count = struct.unpack_from("<40xQ12xH", elf)
    sections = [struct.unpack_from("<4xI16xQQI", elf, start + 64 * n) for n in range(count)]
    offsets, entry = {}, 0
    for _, start, size, link in (each for each in sections if each[0] == _SYMBOL_TABLE):
        for name, offset in struct.iter_unpack("<I4xQ8x", elf[start : start + size]):
            if match := _HOOK.match(elf, sections[link][1] + name):
                offsets[match[1].decode()] = offset
            elif elf.startswith(b"PyInit__memray\0", sections[link][1] + name):
                entry = offset
    loaded_at = (_address(ctypes.CDLL(extension)["PyInit__memray"]).value or 0) - entry
    return {name: loaded_at + offset for name, offset in offsets.items() if entry}


def redirections(extension: str) -> list[tuple[ctypes.c_void_p, int]]:
    """Where the job's function objects hold such an address, and the hook to put there."""
    process, libc = ctypes.CDLL(None), ctypes.CDLL("libc.so.6")
    hooks = _hooks(extension)
    addresses = {name: _address(libc[name]).value for name in hooks}
    if any(_address(process[name]).value != address for name, address in addresses.items()):
        return []  # another allocator is in use, which the hooks would call instead
    by_address = {address: hooks[name] for name, address in addresses.items()}
    held = map(_address, census.instances(type.__subclasses__(vars(ctypes)["_CFuncPtr"])))
    return [(each, by_address[each.value]) for each in held if each.value in by_address]
