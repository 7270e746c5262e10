"""Outlives the backend by a moment, to end what it leaves behind even after ``kill -9``.

Workers die with the backend by themselves. Their compilers do not. A process belongs to the run if
it is in the backend's session, whose id cannot be reused while the janitor is in it too, or if it
left the session but carries the run's secret mark in its environment, or if the backend saw it in
its tree. Its arguments are the backend's PID and the run's folder. Standard input brings the mark
and the scratch folder, then "+PID TICKS" for a process to end, "~PID TICKS" for another program's
that is paused and must go on, and "-PID TICKS" for neither. A last line of "." says that the
backend has told the user how the run ended. Otherwise the janitor does.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from gpumon.errors import GpumonError
from gpumon.sensors import signals
from gpumon.sensors.processes import Process, all_processes, read_environment, read_process

MARK_VARIABLE = "GPUMON_WORKER"
_PATIENCE_S = 5.0


def _leftovers(
    mark: bytes, seen: set[tuple[int, int]], myself: Process, session: int | None
) -> list[Process]:
    return [
        process
        for process in all_processes()
        if process.pid not in (myself.pid, myself.session)
        and not process.zombie
        and process.start_ticks >= myself.start_ticks
        and (
            process.session == session
            or (process.pid, process.start_ticks) in seen
            or mark in read_environment(process.pid)
        )
    ]


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, an alert does not inherit this
    mark, _, scratch = sys.stdin.buffer.readline().removesuffix(b"\n").partition(b" ")
    seen: set[tuple[int, int]] = set()
    paused: set[tuple[int, int]] = set()
    is_said = False
    for line in sys.stdin.buffer:  # ends when the backend does
        if line == b".\n":
            is_said = True
            continue
        pid, start_ticks = map(int, line[1:].split())
        for sign, group in ((b"+", seen), (b"~", paused)):
            (group.add if line.startswith(sign) else group.discard)((pid, start_ticks))
    for pid, start_ticks in paused:
        signals.send(pid, start_ticks, signal.SIGCONT)
    myself = read_process(os.getpid())
    if not scratch or myself is None:
        return
    # A backend that was started by hand may be in a shell's session, whose processes are not ours.
    session = myself.session if sys.argv[1] == str(myself.session) else None
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        leftovers = _leftovers(f"{MARK_VARIABLE}=".encode() + mark, seen, myself, session)
        if not leftovers:
            break
        for process in leftovers:
            signals.send(process.pid, process.start_ticks, signal.SIGKILL)
        time.sleep(0.02)
    shutil.rmtree(scratch, ignore_errors=True)
    if not is_said:
        from gpumon.backend import lost

        with contextlib.suppress(GpumonError, OSError):  # the folder has been deleted
            lost.tell_of(Path(sys.argv[2]))


if __name__ == "__main__":
    main()
