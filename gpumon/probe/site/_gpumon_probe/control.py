"""Whether gpumon wants one of the job's workers to retire."""

from __future__ import annotations

import contextlib
import json
import os
import time

from . import channel
from .values import Json

_PATH = os.environ.get("GPUMON_CONTROL", "")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_SETTLING_S = 0.05
_stamp: object = None
_wishes: Json = {}


def _read() -> Json:
    """The last that was read, while a cleaner of temporary files has taken the file away."""
    global _stamp, _wishes
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(_PATH)
        # A replacement may reuse the inode within one tick of the file system's clock.
        is_settled = abs(time.time() - status.st_mtime) > _SETTLING_S
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if stamp != _stamp:
            with open(_PATH, "rb") as file:
                _wishes = json.loads(file.read())
            _stamp = stamp if is_settled else None
    return _wishes if isinstance(_wishes, dict) else {}


def wants(wish: str) -> bool:
    return bool(_read().get(wish))


def is_over_cap(size_bytes: int) -> bool:
    return bool(size_bytes > (_read().get("max_rss_bytes") or size_bytes))


def rss_bytes(pid: int) -> int:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        _, resident, of_files = map(int, file.read(200).split()[:3])
        if of_files or not resident:
            return resident * _PAGE_BYTES
        with open(f"/proc/{pid}/smaps", "rb") as smaps:  # gVisor's RSS has whole libraries in it
            return sum(int(line.split()[1]) for line in smaps if line[:10] == b"Anonymous:") << 10
    return 0


def reason_to_retire(pid: int, began_s: float, tasks: int) -> str | None:
    try:
        wishes = _read()
        requests = (wishes.get("retire_all_before"), (wishes.get("retire") or {}).get(str(pid)))
        if any(at_s is not None and began_s < at_s <= time.monotonic() for at_s in requests):
            return "request"
        max_rss_bytes, max_tasks = wishes.get("max_rss_bytes"), wishes.get("max_tasks")
        if tasks and max_rss_bytes and rss_bytes(pid) > max_rss_bytes:
            return "max_rss"
        if tasks and max_tasks and tasks >= max_tasks:
            return "max_tasks"
    except (AttributeError, TypeError, ValueError):
        pass  # a malformed file asks for nothing
    return None


def report_retired(pid: int, reason: str) -> None:
    channel.send("retired", pid=pid, reason=reason, rss_bytes=rss_bytes(pid))
