"""Who is on this machine's GPUs: the job that each listed process is part of."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpumon.launch import jobs
from gpumon.protocol.records import LIVE_STATES
from gpumon.runlog.home import list_runs
from gpumon.runlog.labels import name_of
from gpumon.sensors import processes, roles
from gpumon.sensors.files import field, read_bytes
from gpumon.units import printable

_MAX_ANCESTORS = 64


@dataclass(frozen=True)
class GpuUser:
    """A live run has a ``run_path``. A job that the user may attach to has ``start_ticks``."""

    name: str
    pid: int
    about: str
    run_path: str | None = None
    start_ticks: int | None = None


def _lineage(pid: int) -> Iterator[int]:
    for _ in range(_MAX_ANCESTORS):
        if (process := processes.read_process(pid)) is None:
            return
        yield pid
        pid = process.parent_pid


def _live_runs() -> dict[int | Path, GpuUser]:
    """By what marks their processes: an ancestor, or the folder of a wrapped job's probes."""
    marked: dict[int | Path, GpuUser] = {}
    for folder, summary in list_runs():
        if summary.state in LIVE_STATES and summary.pid and summary.socket:
            scratch, job = Path(summary.socket).parent, folder.meta.request.job
            if scratch.exists():  # or it is live on another host
                about = f"The live run {folder.meta.id}. Click to open it."
                run = GpuUser(name_of(folder, summary), summary.pid, about, str(folder.path))
                marked[scratch] = marked[(job and job.pid) or summary.pid] = run
    return marked


def _stranger(pid: int) -> GpuUser:
    if (process := processes.read_process(pid)) is None:
        return GpuUser(f"PID {pid}", pid, "It is in another container, or hidden from you.")
    arguments = processes.read_arguments(pid)
    uid = field(read_bytes(f"/proc/{pid}/status"), b"Uid:")
    name = printable(roles.name_of(process.name, arguments, roles.is_python(arguments, "")))
    about = f"PID {pid}. gpumon attaches only to your own jobs."
    return GpuUser(f"{jobs.user_name(uid)}: {name}", pid, about)


def gpu_users(pids: Collection[int]) -> dict[int, GpuUser]:
    """For each PID that a driver lists. The processes of one job have the same user."""
    if processes.in_container() and not all(map(processes.exists, pids)):
        about = "The driver's PIDs are not this container's. Use Attach to find your job."
        return {pid: GpuUser(f"PID {pid}", pid, about) for pid in pids}
    runs, users = _live_runs(), {}
    mains = {pid: job for job in jobs.attachable() if job.role == "main" for pid in job.family}
    for pid in pids:
        probes = processes.read_variables(pid).get("GPUMON_PROBE")
        marks = (*_lineage(pid), *([Path(probes).parent] if probes else ()))
        if run := next(filter(None, map(runs.get, marks)), None):
            users[pid] = run
        elif job := mains.get(pid):
            about = f"PID {job.pid}: {job.command[:300]}\nClick to attach. That only reads."
            users[pid] = GpuUser(job.name, job.pid, about, start_ticks=job.start_ticks)
        else:
            users[pid] = _stranger(pid)
    return users
