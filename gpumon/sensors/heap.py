"""What a process's resident memory is made of, read from outside, so that it pays nothing.

Anyone may see how much is files, shared memory and malloc's main heap. Where the process's memory
can be opened, glibc's arenas give what ``mallinfo2`` would, and Python's pools are counted.
"""

import contextlib
import os
import struct
from array import array
from collections.abc import Iterator

from gpumon.sensors.files import field, read_bytes, read_stat
from gpumon.sensors.stacks.runtime import Memory, Unreadable
from gpumon.sensors.tree import PAGE_BYTES
from gpumon.units import KIB, MIB

Makeup = dict[str, int]
"""Bytes in ``shared``, ``of_files``, ``private`` and, of the last, ``main_heap``. With the memory
open, also in ``python`` and, unless malloc is another's, ``heap`` and ``heap_free``."""

_STATUS = {"private": b"RssAnon:", "of_files": b"RssFile:", "shared": b"RssShmem:"}
_BINS, _TOP = 127, 96
_ARENA = struct.Struct(f"<Q8x{2 * _BINS}Q16xQ16xQ")
"""glibc's ``malloc_state``, from ``top`` on: the bins, the next arena, and ``system_mem``."""
_CHUNK = struct.Struct("<8xQQQ")
_POOL = struct.Struct("<36xI4xI")
"""CPython's ``pool_header``: its blocks' size class, and the last one's offset."""
_POOL_BYTES = (4 * KIB, 16 * KIB)
_MAX_ARENAS, _MAX_CHUNKS, _MAX_POOLS = 256, 100_000, 16_384


def read_makeup(pid: int, descriptor: int | None) -> Makeup:
    """Empty if the process has ended. ``descriptor`` is for its ``/proc/PID/mem``."""
    status, spans = read_bytes(f"/proc/{pid}/status"), list(_writable_spans(pid))
    if not (spans and field(status, b"RssAnon:")):
        return {}
    makeup = {name: field(status, key) or 0 for name, key in _STATUS.items()}
    makeup["main_heap"] = sum(len(span) for span, name in spans if name == b"[heap]")
    if descriptor is not None:
        memory = Memory(descriptor)
        with contextlib.suppress(Unreadable, OSError):
            unnamed = [span for span, name in spans if not name or name.startswith(b"[anon:")]
            makeup["python"] = _python_bytes(pid, memory, unnamed)
            libc = (span for span, name in spans if b"/libc.so" in name or b"/libc-2." in name)
            makeup |= _read_malloc(pid, memory, next(libc, range(0)))
    return makeup


def _writable_spans(pid: int) -> Iterator[tuple[range, bytes]]:
    for line in read_bytes(f"/proc/{pid}/maps").split(b"\n"):
        if b" rw-p " in line:
            span, *_, name = (*line.split(None, 5), b"")[:6]
            yield range(*(int(each, 16) for each in span.split(b"-"))), name


def _python_bytes(pid: int, memory: Memory, spans: list[range]) -> int:
    """Small objects are in pools, and a page at every stride tells whether it begins one."""
    stride = MIB // 4 * (1 + sum(map(len, spans)) // (_MAX_POOLS * MIB // 4))
    pools, pages = 0, os.open(f"/proc/{pid}/pagemap", os.O_RDONLY)
    try:
        for span in spans:
            for address in range(span.start + -span.start % stride, span.stop, stride):
                # To read a page that is not resident would bring it in.
                if os.pread(pages, 8, address // PAGE_BYTES * 8)[7:] >= b"\x80":
                    with contextlib.suppress(Unreadable):
                        size_class, last = _POOL.unpack(memory.read(address, _POOL.size))
                        pools += size_class < 32 and last + 16 * (size_class + 1) in _POOL_BYTES
    finally:
        os.close(pages)
    return pools * stride


def _read_malloc(pid: int, memory: Memory, data: range) -> Makeup:
    """glibc exports neither structure, so each is found in its data by what it must hold."""
    words = array("Q", memory.read(data.start, len(data)))
    # The last bin is never used, and an empty bin points at itself, as if it were a chunk.
    empty = [n for n in range(len(words) - 1) if words[n] == words[n + 1] == data[8 * n] - 16]
    heap_start = int(b"".join(read_stat(f"/proc/{pid}")[44:45]) or 0)
    if not (empty and heap_start and heap_start in words):
        raise Unreadable
    first = data[8 * empty[-1]] - 16 * _BINS
    # ``mmapped_mem`` is two words before ``sbrk_base``.
    held_bytes, free_bytes, budget = words[words.index(heap_start) - 2], 0, iter(range(_MAX_CHUNKS))
    address = first
    for _ in range(_MAX_ARENAS):
        top, *bins, following, system_bytes = _ARENA.unpack(memory.read(address, _ARENA.size))
        held_bytes += system_bytes
        free_bytes += memory.number(top + 8) & ~7
        for number in range(_BINS):
            free_bytes += _bin_bytes(memory, address + 16 * number, bins[2 * number], budget)
        if following in data:  # the ring is back at the main arena
            return {"heap": held_bytes - free_bytes, "heap_free": free_bytes}
        address = following + _TOP
    raise Unreadable


def _bin_bytes(memory: Memory, head: int, chunk: int, budget: Iterator[int]) -> int:
    """The process goes on meanwhile, so the list is followed only as far as it is whole."""
    total_bytes, before = 0, head
    while chunk != head:
        size, following, back = _CHUNK.unpack(memory.read(chunk, _CHUNK.size))
        if next(budget, None) is None:
            raise Unreadable
        if back != before:
            break
        total_bytes, before, chunk = total_bytes + (size & ~7), chunk, following
    return total_bytes
