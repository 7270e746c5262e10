"""The folder in which a process is asked for an inspection. See ``_gpumon_probe.inspector``."""

import importlib.util
import json
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gpumon import probe
from gpumon.runlog.files import write_whole

_MAX_CAPTURE_BYTES = 128 << 20


def _own_memray() -> str | None:
    spec = importlib.util.find_spec("memray")  # which a bundle lacks
    return str(Path(spec.origin).parent) if spec and spec.origin else None


class TraceDetail(NamedTuple):
    is_native: bool = True
    """Native stacks make tracing five times as slow."""
    has_small_objects: bool = True
    """Python's may fill the trace before a leak in other memory has shown."""

    @classmethod
    def of(cls, regions: set[str | None], is_retry: bool) -> "TraceDetail":
        """For leaks in these regions."""
        if not regions:
            return cls()
        is_native = not regions <= {"python", "gpu_tensors"}
        return cls(is_native, not (is_retry and regions <= {"heap", "mapped", "gpu_tensors"}))


class InspectionOrder:
    def __init__(
        self,
        scratch: Path,
        pid: int,
        for_s: float,
        at_most_s: float,
        detail: TraceDetail | None = None,
    ) -> None:
        """A worker goes on past ``for_s`` until it has rested often enough."""
        self.folder, self.at_most_s = scratch / f"inspect-{pid}", at_most_s
        self.is_withdrawn = False
        self.timings = Counter[str]()
        """How many candidates of each kernel a job's own tuner timed under the tracer."""
        self.folder.mkdir(mode=0o700)
        max_bytes = min(_MAX_CAPTURE_BYTES, shutil.disk_usage(scratch).free // 4)
        order = {"for_s": for_s, "at_most_s": at_most_s, "max_bytes": max_bytes}
        how = {"memray": _own_memray(), **(detail or TraceDetail())._asdict()}
        write_whole(self.folder / "order", json.dumps(order | how).encode())

    @property
    def has_begun(self) -> bool:
        return (self.folder / "log").exists()

    @property
    def is_done(self) -> bool:
        return (self.folder / "done").exists()

    def withdraw(self) -> None:
        """The process stops tracing within a moment."""
        self.is_withdrawn = True
        (self.folder / "order").unlink(missing_ok=True)

    def reading_command(self, room_bytes: int) -> list[str]:
        """Only the memray that wrote a capture can be relied on to read it."""
        with (self.folder / "log").open("rb") as log:
            about = json.loads(log.readline()) | json.loads(log.readline())
        is_ours = about.get("memray") in (None, _own_memray())
        python = sys.executable if is_ours else about["python"]
        return [python, "-IS", str(probe.READING_SCRIPT), str(self.folder), str(room_bytes)]

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
