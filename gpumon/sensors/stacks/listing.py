"""Several processes' stacks as one text of bounded size."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from gpumon.sensors.stacks.frames import Stack, StackFrame
from gpumon.units import printable

MAX_CHARACTERS = 8000
_INNER_FRAMES, _OUTER_FRAMES = 10, 8
_MAX_NAME = 160
_MAX_NAMED = 4
_LIBRARY = re.compile(r"^.*/lib(?:64)?/python[\d.]+/(?:(?:site|dist)-packages/)?")
_OWN = ("/_gpumon_probe/", "/gpumon/worker/")
_STARTERS = ("_bootstrap", "_bootstrap_inner")  # every thread begins in these


@dataclass(frozen=True)
class Stacks:
    by_pid: dict[int, list[Stack]] = field(default_factory=dict)
    text: str = ""
    is_coming: bool = False
    """More are being read, and should be there in a moment."""
    code: dict[StackFrame, str] = field(default_factory=dict)
    """The line of source at each stack's innermost frame, where it could be read."""
    sleeps_s: dict[int, float] = field(default_factory=dict)
    """By PID: how much longer its main thread was going to sleep, where that could be read."""


def list_stacks(by_pid: Mapping[int, list[Stack]], hide: Callable[[str], str]) -> str:
    """Main threads come first, and threads that wait in the same place are listed together."""
    waiters: dict[Stack, list[str]] = {}
    for is_main in (True, False):
        for pid, stacks in by_pid.items():
            for stack in stacks[:1] if is_main else stacks[1:]:
                if theirs := tuple(filter(_says_something, stack)):
                    name = f"Process {pid}" if is_main else f"A thread of {pid}"
                    waiters.setdefault(theirs, []).append(name)
    blocks, room = [], MAX_CHARACTERS
    for stack, names in waiters.items():
        more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
        head = f"{', '.join(names[:_MAX_NAMED]).capitalize()}{more}, innermost call first:"
        block = "\n".join([head, *_lines(stack, hide)])
        if len(block) < room:
            blocks.append(block)
            room -= len(block) + 1
    if left_out := len(waiters) - len(blocks):
        blocks.append(f"[{left_out} more stack(s) left out]")
    return "\n".join(blocks)


def _says_something(frame: StackFrame) -> bool:
    return not any(own in frame.file for own in _OWN) and frame.function not in _STARTERS


def _lines(stack: Stack, hide: Callable[[str], str]) -> Iterator[str]:
    def short(name: str) -> str:
        name = printable(hide(name)).replace("\n", " ")  # hidden first, or a cut could split it
        return name if len(name) <= _MAX_NAME else f"…{name[-_MAX_NAME:]}"

    def line(frame: StackFrame) -> str:
        file = _LIBRARY.sub("…/", hide(frame.file))
        return f'  File "{short(file)}", line {frame.line} in {short(frame.function)}'

    # In a deep stack the job's own code says most, and it may be anywhere among libraries' frames.
    outer = range(_INNER_FRAMES, len(stack))
    kept = sorted(outer, key=lambda index: bool(_LIBRARY.match(stack[index].file)))[:_OUTER_FRAMES]
    for index, frame in enumerate(stack):
        if index < _INNER_FRAMES or index in kept:
            yield line(frame)
        elif index == _INNER_FRAMES or index - 1 in kept:
            yield "  …"
