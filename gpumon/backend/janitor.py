"""Outlives the backend by a moment, to end what it leaves behind even after ``kill -9``.

Workers die with the backend by themselves. Their compilers do not. A process belongs to the run if
it is in the backend's session, whose id cannot be reused while the janitor is in it too, or if it
left the session but carries the run's secret mark in its environment, or if the backend saw it in
its tree. Standard input brings the mark and the scratch folder, then "+PID TICKS" and "-PID TICKS".
"""

import contextlib
import os
import shutil
import signal
import sys
import time

from gpumon.sensors.processes import Process, all_processes, read_environment, read_process

MARK_VARIABLE = "GPUMON_WORKER"
_PATIENCE_S = 5.0


def _kill(process: Process) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        try:
            handle = os.pidfd_open(process.pid)  # pins the identity that is checked next
            stack.callback(os.close, handle)
        except (AttributeError, OSError):  # before Linux 5.3
            handle = None
        now = read_process(process.pid)
        if now is None or now.start_ticks != process.start_ticks:
            return
        if handle is None:
            os.kill(process.pid, signal.SIGKILL)
        else:
            signal.pidfd_send_signal(handle, signal.SIGKILL)


def _leftovers(mark: bytes, seen: set[tuple[int, int]], myself: Process) -> list[Process]:
    return [
        process
        for process in all_processes()
        if process.pid not in (myself.pid, myself.session)
        and not process.zombie
        and process.start_ticks >= myself.start_ticks
        and (
            process.session == myself.session
            or (process.pid, process.start_ticks) in seen
            or mark in read_environment(process.pid)
        )
    ]


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    mark, _, scratch = sys.stdin.buffer.readline().removesuffix(b"\n").partition(b" ")
    seen: set[tuple[int, int]] = set()
    for line in sys.stdin.buffer:  # ends when the backend does
        pid, start_ticks = map(int, line[1:].split())
        (seen.add if line.startswith(b"+") else seen.discard)((pid, start_ticks))
    myself = read_process(os.getpid())
    if not scratch or myself is None:
        return
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        leftovers = _leftovers(f"{MARK_VARIABLE}=".encode() + mark, seen, myself)
        if not leftovers:
            break
        for process in leftovers:
            _kill(process)
        time.sleep(0.02)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
