"""Sends the signal that a job's probe answers with an inspection, only when that is harmless."""

import asyncio
import signal
import time
from pathlib import Path

from gpumon.errors import GpumonError
from gpumon.sensors import processes, signals
from gpumon.sensors.activity import ABSOLUTE_SLEEP
from gpumon.sensors.files import read_bytes, read_text

_PATIENCE_S = 20.0
_CALM_LOOKS, _LOOK_EVERY_S = 20, 0.005


def obstacle(pid: int, scratch: Path) -> str | None:
    """Why the process would not answer, as the end of a sentence about it."""
    status = dict(line.partition(":")[::2] for line in read_text(f"/proc/{pid}/status").split("\n"))
    bit = 1 << signal.SIGURG - 1
    is_caught = "SigCgt" not in status or int(status["SigCgt"], 16) & bit  # gVisor does not say
    if not is_caught or "python" not in Path(processes.read_executable(pid)).name:
        return "has no probe: it is not Python, or was started with -I, -E or -S"
    if (scratch / "doorbell-taken").exists() or int(status.get("SigBlk", "0"), 16) & bit:
        return "handles, blocks or listens for SIGURG, by which gpumon would ask it"
    return None


def _would_wake_early(pid: int) -> bool:
    """Python takes its own waits up again, but C's ``sleep`` and ``pause`` return."""
    place, call = read_text(f"/proc/{pid}/wchan"), read_bytes(f"/proc/{pid}/syscall")
    if "nanosleep" in place:
        return bool(call) and call.split()[1:3] != ABSOLUTE_SLEEP
    return "pause" in place or "sigsuspend" in place


async def ring(pid: int, start_ticks: int) -> None:
    deadline_s, calm = time.monotonic() + _PATIENCE_S, 0
    while (calm := 0 if _would_wake_early(pid) else calm + 1) < _CALM_LOOKS:
        if time.monotonic() > deadline_s:
            raise GpumonError("It kept sleeping in native code, which a signal would cut short.")
        await asyncio.sleep(_LOOK_EVERY_S)
    signals.send(pid, start_ticks, signal.SIGURG)
