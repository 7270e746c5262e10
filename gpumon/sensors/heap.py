"""What a process's resident memory is made of, read from outside, so that it pays nothing.

Anyone may see how much is files, shared memory and malloc's main heap. Where the process's memory
can be opened, glibc's arenas give what ``mallinfo2`` would, and Python's pools are counted.
"""

import contextlib
import re
import struct
from array import array
from collections.abc import Iterator
from pathlib import Path

from gpumon.sensors.files import field, read_bytes, read_stat
from gpumon.sensors.stacks.runtime import Memory, Unreadable
from gpumon.sensors.tree import PAGE_BYTES
from gpumon.units import KIB, MIB

Makeup = dict[str, int]
"""Bytes in ``shared``, ``of_files``, ``private`` and, of the last, ``main_heap``. With the memory
open, also in ``python`` and, if malloc can be read, ``heap``, ``heap_free`` and ``anonymous``, for
all other mappings. Those three count pages that are not resident too."""

_STATUS = (b"RssAnon:", b"RssFile:", b"RssShmem:")
_BINS, _TOP = 127, 96
_ARENA = struct.Struct(f"<Q8x{2 * _BINS}Q16xQ16xQ")
"""glibc's ``malloc_state``, from ``top`` on: the bins, the next arena, and ``system_mem``."""
_CHUNK = struct.Struct("<8xQQQ")
_POOL = struct.Struct("<36xI4xI")
"""CPython's ``pool_header``: its blocks' size class, and the last one's offset."""
_POOL_BYTES = (4 * KIB, 16 * KIB)
_MAX_ARENAS, _MAX_CHUNKS, _MAX_POOLS = 256, 100_000, 16_384


class _Resident(Memory):
    """To read a page that is swapped out would bring it in, at the cost of one that is in use."""

    def __init__(self, descriptor: int, pagemap: int) -> None:
        super().__init__(descriptor)
        self._pages = Memory(pagemap)

    def read(self, address: int, size: int) -> bytes:
        if self._pages.number(address // PAGE_BYTES * 8) >= 0:  # the top bit is for "present"
            raise Unreadable
        return super().read(address, size)


def read_makeup(pid: int, descriptor: int | None) -> Makeup:
    """Empty if the process has ended. ``descriptor`` is for its ``/proc/PID/mem``."""
    status, maps = read_bytes(f"/proc/{pid}/status"), read_bytes(f"/proc/{pid}/maps")
    private, of_files, shared = (field(status, key) or 0 for key in _STATUS)
    if not (maps and private):
        return {}
    # Linux also counts as shared an ``mmap(-1, size)`` that only this process has.
    named = min(shared, sum(map(len, _spans(maps, rb"...s .* (?:/dev/shm/|/memfd:|/SYSV).*"))))
    makeup = {"private": private, "of_files": of_files + shared - named, "shared": named}
    makeup["main_heap"] = sum(map(len, _spans(maps, rb"rw-p .* \[heap\]")))
    if descriptor is not None:
        with contextlib.suppress(Unreadable, OSError), Path(f"/proc/{pid}/pagemap").open() as pages:
            memory = _Resident(descriptor, pages.fileno())
            unnamed = _spans(maps, rb"rw-p \S+ \S+ 0 *(?:\[anon:.*)?")
            makeup["python"] = python_bytes = _python_bytes(memory, unnamed)
            for data in _spans(maps, rb"rw-p .*/libc(?:\.so|-2\.).*")[:1]:
                held, free = _read_malloc(pid, memory, data)
                rest = sum(map(len, unnamed)) + makeup["main_heap"] - held - python_bytes
                makeup |= {"heap": held - free, "heap_free": free, "anonymous": rest}
    return makeup


def _spans(maps: bytes, rest_of_line: bytes) -> list[range]:
    found = re.findall(rb"(?m)^(\w+)-(\w+) %s$" % rest_of_line, maps)
    return [range(int(start, 16), int(end, 16)) for start, end in found]


def _python_bytes(memory: Memory, spans: list[range]) -> int:
    """Small objects are in pools, and a page at every stride tells whether it begins one."""
    pools, stride = 0, MIB // 4 * (1 + sum(map(len, spans)) // (_MAX_POOLS * MIB // 4))
    for span in spans:
        for address in range(span.start + -span.start % stride, span.stop, stride):
            with contextlib.suppress(Unreadable):
                size_class, last = _POOL.unpack(memory.read(address, _POOL.size))
                pools += size_class < 32 and last + 16 * (size_class + 1) in _POOL_BYTES
    return pools * stride


def _read_malloc(pid: int, memory: Memory, data: range) -> tuple[int, int]:
    """What it holds, and has free. glibc exports neither structure, so each is searched for."""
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
        heads = range(address, address + 16 * _BINS, 16)
        for head, chunk in zip(heads, bins[::2], strict=True):
            free_bytes += _bin_bytes(memory, heads, head, chunk, budget)
        if following in data:  # the ring is back at the main arena
            return held_bytes, free_bytes
        address = following + _TOP
    raise Unreadable


def _bin_bytes(memory: Memory, heads: range, head: int, chunk: int, budget: Iterator[int]) -> int:
    """The process goes on meanwhile, so the list is followed only as far as it is whole. A chunk
    that was just moved leads to the head of another bin."""
    total_bytes, before = 0, head
    while chunk not in heads:
        size, following, back = _CHUNK.unpack(memory.read(chunk, _CHUNK.size))
        if next(budget, None) is None:
            raise Unreadable
        if back != before:
            break
        total_bytes, before, chunk = total_bytes + (size & ~7), chunk, following
    return total_bytes
