"""Finding CPython's runtime in a process, and where its structures keep what a stack needs."""

import contextlib
import mmap
import os
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path

from gpumon.sensors.files import read_bytes

_MAX_READ_BYTES = 1 << 20
_ELF_64_LITTLE = b"\x7fELF\x02\x01"
_LOAD, _DYNAMIC_SYMBOLS = 1, 11
_SECTION = struct.Struct("<4xI16xQQI")
_SYMBOL = struct.Struct("<I2xHQ8x")


class Unreadable(Exception):
    pass


class Memory:
    """Of one process, through a descriptor for its ``/proc/PID/mem``."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, address: int, size: int) -> bytes:
        with contextlib.suppress(OSError, OverflowError):
            if 0 <= size <= _MAX_READ_BYTES:
                data = os.pread(self._descriptor, size, address)
                if len(data) == size:
                    return data
        raise Unreadable

    def number(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self.read(address, size), "little", signed=True)


@dataclass(frozen=True)
class Layout:
    """Offsets in bytes, as ``offsetof`` gives them for the headers of a 64-bit CPython."""

    minor: int
    interpreters: int
    threads: int
    next_thread: int
    frame: tuple[int, ...]
    """The pointers that lead from a thread to its innermost frame."""
    caller: int
    code: int
    instruction: int
    file: int
    function: int
    first_line: int
    line_table: int
    bytecode: int = 0
    owner: int = 0


_LAYOUTS = {
    9: Layout(9, 32, 8, 8, (24,), 24, 32, 104, 104, 112, 40, 120),
    10: Layout(10, 32, 8, 8, (24,), 24, 32, 96, 104, 112, 40, 120),
    11: Layout(11, 40, 16, 8, (56, 8), 48, 32, 56, 112, 120, 72, 136, 184, 69),
    12: Layout(12, 40, 72, 8, (56, 0), 8, 0, 56, 112, 120, 68, 136, 192, 70),
}
_PUBLISHED = {
    13: Layout(13, 40, 72, 168, (184,), 232, 240, 248, 280, 288, 312, 304, 344, 264),
    14: Layout(14, 40, 72, 192, (208,), 256, 264, 272, 320, 328, 352, 344, 384, 288),
}
"""Later runtimes begin with a table of their own offsets. These are the places in that table."""
_IS_FREE_THREADED = 16


def find_runtime(pid: int, memory: Memory) -> tuple[int, Layout]:
    """The address of ``_PyRuntime``, which is in the program or else in its libpython."""
    program = Path(f"/proc/{pid}/exe")
    with contextlib.suppress(OSError):
        name = os.fsencode(program.readlink())
        for line in read_bytes(f"/proc/{pid}/maps").splitlines():
            span, _, offset, _, _, path = (*line.split(None, 5), b"")[:6]
            if int(offset, 16) or not (path == name or b"/libpython3" in path):
                continue
            file = program if path == name else Path(f"/proc/{pid}/root{os.fsdecode(path)}")
            symbols = _symbols(file, int(span.partition(b"-")[0], 16))
            if runtime := symbols.get(b"_PyRuntime"):
                if version := symbols.get(b"Py_Version"):  # from 3.11
                    return runtime, _layout(memory.number(version + 2, 1), runtime, memory)
                if named := re.search(rb"python3\.(\d+)[^/]*$", path):
                    return runtime, _layout(int(named[1]), runtime, memory)
    raise Unreadable


def _layout(minor: int, runtime: int, memory: Memory) -> Layout:
    if minor in _LAYOUTS:
        return _LAYOUTS[minor]
    if minor not in _PUBLISHED or memory.number(runtime + _IS_FREE_THREADED):
        raise Unreadable
    places = _PUBLISHED[minor]
    offsets = {
        name: memory.number(runtime + place)
        for name, place in vars(places).items()
        if name not in ("minor", "frame")
    }
    return replace(places, frame=(memory.number(runtime + places.frame[0]),), **offsets)


def _symbols(path: Path, loaded_at: int) -> dict[bytes, int]:
    """The addresses of what an ELF file exports."""
    with (
        contextlib.suppress(ValueError, IndexError, StopIteration, struct.error),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as elf,
    ):
        if elf[:6] != _ELF_64_LITTLE:
            return {}
        segments_at, sections_at, segments, sections = struct.unpack_from("<32xQQ8xH2xH", elf)
        loads = (struct.unpack_from("<I12xQ", elf, segments_at + 56 * n) for n in range(segments))
        shift = loaded_at - next(address for kind, address in loads if kind == _LOAD)
        headers = [_SECTION.unpack_from(elf, sections_at + 64 * n) for n in range(sections)]
        _, start, size, link = next(each for each in headers if each[0] == _DYNAMIC_SYMBOLS)
        names = elf[headers[link][1] : headers[link][1] + headers[link][2]]
        return {
            names[name : names.index(0, name)]: address + shift
            for name, section, address in _SYMBOL.iter_unpack(elf[start : start + size])
            if section
        }
    return {}
