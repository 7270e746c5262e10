"""A pool's worker, or a compiler, that computes on and on while the rest of the job waits."""

import statistics

from gpumon.findings.lookups import Lookups
from gpumon.findings.stalls.evidence import (
    LONG_PATIENCE_S,
    PATIENCE_S,
    USUAL_TIMES,
    command_of,
    stacks_of,
    stall,
)
from gpumon.findings.stalls.progress import Progress
from gpumon.findings.words.stalls import JobStall, SpinningWorker
from gpumon.protocol.events import Found
from gpumon.sensors.stacks.frames import StackFrame
from gpumon.state.current import CurrentState
from gpumon.state.processes import ProcessState

_COMPILER_PATIENCE_S = 300.0
_WORKER_LOOPS = {
    ("pool.py", "worker"),
    ("process.py", "_process_worker"),
    ("process_executor.py", "_process_worker"),
    ("worker.py", "_worker_loop"),
}
"""Of multiprocessing, concurrent.futures, loky and a DataLoader."""


def find_spinner(current: CurrentState, lookups: Lookups, progress: Progress) -> Found | None:
    alive, now_s, signs = current.processes.alive, progress.now_s, progress.signs
    spinning = {s: each.spinning_since_s for s, each in signs.items() if each.spinning_since_s}
    others_s = (each.active_s for source, each in signs.items() if source not in spinning)
    if not spinning or now_s - max([progress.stirred_s, *others_s]) < PATIENCE_S / 2:
        return None
    spinner = alive[min(spinning, key=spinning.__getitem__)]
    since_s, roles = spinning[spinner.source], {alive[source].role for source in spinning}
    workers = [each for each in alive.values() if each.pool not in (None, "other")]
    usual_s = statistics.median(progress.tasks_s) if progress.tasks_s else None
    waited_s = round(now_s - since_s)
    if roles == {"compiler"} and (workers or progress.has_steps):
        if waited_s < max(_COMPILER_PATIENCE_S, USUAL_TIMES * progress.usual_gap_s):
            return None
        facts = JobStall(spinner.pid, command_of(spinner, lookups), waited_s, is_busy=True)
        stacks = stacks_of([alive.get(spinner.owner or "", spinner)], since_s, lookups)
        return stall("Job", facts, stacks, is_alarm=waited_s >= LONG_PATIENCE_S)
    # If most of a pool is at it, its tasks are simply long.
    is_odd = (
        roles == {"worker"} and spinner in workers and 2 * len(spinning) <= max(2, len(workers))
    )
    patience_s = max(PATIENCE_S, USUAL_TIMES * (usual_s or 0), 2 * max(progress.tasks_s, default=0))
    if not is_odd or waited_s < patience_s:
        return None
    stacks = stacks_of([spinner, *alive.values()], since_s, lookups)
    has_siblings = len(workers) > len(spinning)
    is_pool = _is_in_pool(spinner, [f for s in stacks.by_pid.get(spinner.pid or 0, ()) for f in s])
    is_alarm = is_pool and progress.has_results and 4 * len(spinning) <= max(4, len(workers))
    if not (is_alarm or (has_siblings and (is_pool or spinner.pid not in stacks.by_pid))):
        return None  # such as a child that does all of the job's work
    words = SpinningWorker(spinner.pid, spinner.series, waited_s, usual_s, len(spinning) - 1)
    return stall("Job", words, stacks, is_alarm)


def _is_in_pool(worker: ProcessState, frames: list[StackFrame]) -> bool:
    places = {(frame.file.rpartition("/")[2], frame.function) for frame in frames}
    return worker.cooperative or not places.isdisjoint(_WORKER_LOOPS)
