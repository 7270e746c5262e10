"""What Python stacks say of a wait, where /proc shows only a lock or a poll."""

import re

from gpumon.sensors.signs import WaitKind
from gpumon.sensors.stacks.frames import Stack
from gpumon.sensors.stacks.listing import Stacks

_TAKES_LOCK = re.compile(r"with [\w.,\[\] ]+:|[\w.\[\]]+\.acquire\(\)")
_THREADING = "/threading.py"


def _main(pid: int | None, stacks: Stacks) -> Stack:
    return stacks.by_pid.get(pid or 0, [()])[0]


def is_locked(pid: int | None, stacks: Stacks) -> bool:
    """Its main thread waits to take a lock, or others do in two places.

    Threads that wait in one place may only be taking turns.
    """
    places = {
        frame
        for frame, *_ in stacks.by_pid.get(pid or 0, ())
        if _TAKES_LOCK.fullmatch(stacks.code.get(frame, "")) and not frame.file.endswith(_THREADING)
    }
    return len(places) > 1 or not places.isdisjoint(_main(pid, stacks)[:1])


def timed_wait(pid: int | None, stacks: Stacks) -> WaitKind | None:
    """A socket with a timeout waits in ``poll``, and an event with one as if on a lock."""
    for frame in (main := _main(pid, stacks))[:1]:
        if frame.file.endswith(("/socket.py", "/ssl.py")) and frame.function != "accept":
            return "network"
        code = stacks.code.get(frame, "")
        is_event = sum(each.file.endswith(_THREADING) for each in main[:2]) == 2
        if "sleep(" in code or (is_event and "acquire(True, timeout)" in code):
            return "timer"
    return None


def leaves_work_to_threads(pid: int | None, stacks: Stacks) -> bool:
    """Or may, for all that can be seen."""
    main = _main(pid, stacks)
    return not main or any(
        frame.function in ("join", "_shutdown")
        or frame.file.endswith(("/futures/_base.py", "/multiprocessing/pool.py"))
        for frame in main[:4]
    )
