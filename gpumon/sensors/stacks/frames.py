"""Walking from CPython's runtime to each thread's frames."""

import contextlib
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from gpumon.sensors.stacks.runtime import Layout, Memory, Unreadable, find_runtime

_MAX_THREADS = 512
_MAX_FRAMES = 1024
_MAX_CHARACTERS = 4096
_OWNED_BY_C = 3  # and above: such a frame only marks a call from C
_SIZE, _BYTES, _STRING_STATE = 16, 32, 32
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_COMPACT, _ASCII = 0x20, 0x40


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[StackFrame, ...]
"""Innermost first."""


def read_stacks(pid: int, descriptor: int) -> list[Stack]:
    """The main thread's comes first. There are none for what is no CPython that we know."""
    memory, stacks = Memory(descriptor), list[Stack]()
    with contextlib.suppress(Unreadable):
        runtime, layout = find_runtime(pid, memory)
        interpreter = memory.number(runtime + layout.interpreters)
        thread, reader = memory.number(interpreter + layout.threads), _MemoryReader(memory, layout)
        while thread and len(stacks) < _MAX_THREADS:
            stacks.append(tuple(reader.frames(thread)))
            thread = memory.number(thread + layout.next_thread)
    return [stack for stack in reversed(stacks) if stack]


class _MemoryReader:
    def __init__(self, memory: Memory, layout: Layout) -> None:
        self._memory, self._layout = memory, layout
        self._known: dict[tuple[int, int], StackFrame] = {}

    def frames(self, thread: int) -> Iterator[StackFrame]:
        number, layout, frame = self._memory.number, self._layout, thread
        with contextlib.suppress(Unreadable):
            for offset in layout.frame:
                frame = number(frame + offset)
            for _ in range(_MAX_FRAMES):
                if not frame:
                    return
                if not layout.owner or number(frame + layout.owner, 1) < _OWNED_BY_C:
                    yield self._describe(frame)
                frame = number(frame + layout.caller)

    def _describe(self, frame: int) -> StackFrame:
        number, layout = self._memory.number, self._layout
        code = number(frame + layout.code) & ~7  # from 3.14, its lowest bits are tags
        if layout.bytecode:
            offset = number(frame + layout.instruction) - code - layout.bytecode
        else:
            offset = number(frame + layout.instruction, 4) * (1 if layout.minor == 9 else 2)
        if (code, offset) not in self._known:
            table = number(code + layout.line_table)
            steps = _line_steps(self._memory.read(table + _BYTES, number(table + _SIZE)), layout)
            before = itertools.takewhile(lambda step: step[0] <= max(0, offset), steps)
            line = number(code + layout.first_line, 4) + sum(lines for _, lines in before)
            file, function = (self._text(number(code + n)) for n in (layout.file, layout.function))
            self._known[code, offset] = StackFrame(file, line, function)
        return self._known[code, offset]

    def _text(self, string: int) -> str:
        state, length = (self._memory.number(string + n, 4) for n in (_STRING_STATE, _SIZE))
        width = state >> 2 & 7
        if width not in _ENCODINGS or not state & _COMPACT or length > _MAX_CHARACTERS:
            return "?"
        ascii_at, others_at = (48, 72) if self._layout.minor < 12 else (40, 56)
        start = string + (ascii_at if state & _ASCII else others_at)
        return self._memory.read(start, length * width).decode(_ENCODINGS[width], "replace")


def _line_steps(table: bytes, layout: Layout) -> Iterator[tuple[int, int]]:
    """Each offset in the bytecode at which the line changes, and by how much it does."""
    offset = 0
    if layout.minor < 11:
        for size, lines in struct.iter_unpack("Bb", table[: len(table) & ~1]):
            if layout.minor == 9:
                yield offset + size, lines
            elif lines != -128:  # which stands for no line
                yield offset, lines
            offset += size
        return
    for index, head in enumerate(table):
        if head & 0x80:  # an entry begins: see CPython's Objects/locations.md
            form = head >> 3 & 15
            if form in (13, 14):
                yield offset, _signed_varint(table[index + 1 : index + 7])
            elif form in (11, 12):
                yield offset, form - 10
            offset += 2 * ((head & 7) + 1)


def _signed_varint(data: bytes) -> int:
    value = 0
    for index, byte in enumerate(data):
        value |= (byte & 63) << 6 * index
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1
