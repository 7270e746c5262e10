"""Proves on a real GPU what no stand-in can, with one real sweep of ``kernels/doctor.py``."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpumon import kernels
from gpumon.doctor.checkup import Check, ask_python
from gpumon.errors import GpumonError
from gpumon.launch import starting
from gpumon.protocol import metrics
from gpumon.protocol.commands import RestartWorkers, Stop
from gpumon.protocol.events import Trial
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Request
from gpumon.sources.connection import wait_until_ended
from gpumon.sources.folder import FolderSource
from gpumon.state.run import RunState
from gpumon.units import GIB, MIB, format_duration, format_ms, format_size
from gpumon.views import wording

_PATIENCE_S = 140.0
_INTERVAL_S = 0.2
_SETTLING_S = 1.5
_HELD_BYTES = GIB
_SLACK_BYTES = 64 * MIB
_REPORT = "Please report this, with the whole table."
_MODELS = """
import torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
answer = [torch.cuda.get_device_name(ordinal) for ordinal in range(count)]
"""


def check_on_gpus(python: str) -> list[Check]:
    """One GPU of each model, and a free one where all are alike."""
    names, said = ask_python(python, _MODELS)
    if not names:
        why = said.splitlines()[-1] if said else "PyTorch sees no GPU"
        return [Check("GPU", "fatal", why, "These checks need a GPU, PyTorch and Triton.")]
    devices = {
        name: f"cuda:{names.index(name)}" if len(set(names)) > 1 else "auto" for name in names
    }
    with ThreadPoolExecutor(len(devices)) as threads:
        each = threads.map(lambda name: _check(python, name, devices[name]), devices)
        return [check for checks in each for check in checks]


def _check(python: str, model: str, device: str) -> list[Check]:
    checks: list[Check] = []
    with tempfile.TemporaryDirectory(prefix="gpumon-", ignore_cleanup_errors=True) as folder:
        spec, limits = str(Path(kernels.__file__).with_name("doctor.py")), Limits(workers=1)
        request = Request(spec, python, folder, device, interval_s=_INTERVAL_S, limits=limits)
        launched = starting.start_run(request, Path(folder, "run"))
        launched.pipe.close()
        feed = FolderSource(launched.feed.folder)
        try:
            for check in _Sweep(feed, Path(folder)).checks():
                checks.append(check)  # those that came before a failure still count
        except GpumonError as error:
            refusals = (each.found for each in feed.snapshot().findings.values())
            is_refused = any(found.kind == "gpu_refused" for found in refusals)
            remedy = "Free the GPU, or change its compute mode." if is_refused else _REPORT
            checks.append(Check("sweep", "problem", str(error), remedy))
        finally:
            with contextlib.suppress(GpumonError):
                feed.send(Stop())
            wait_until_ended(feed.folder)
    return [Check(f"{model}: {c.name}", c.status, c.detail, c.remedy) for c in checks]


def _trials_of(state: RunState, kernel: str) -> list[Trial]:
    return [trial for trial in state.trials.latest if trial.candidate.kernel == kernel]


def _judged(name: str, holds: bool, detail: str, is_disturbed: bool = False) -> Check:
    if holds:
        return Check(name, "ok", detail)
    if is_disturbed:
        return Check(name, "warning", detail, "Another program was on the GPU. Try a free one.")
    return Check(name, "problem", detail, _REPORT)


@dataclass(frozen=True)
class _Memory:
    gpu_bytes: float | None
    process_bytes: float | None
    allocated_bytes: float | None


class _Sweep:
    def __init__(self, feed: FolderSource, folder: Path) -> None:
        self._feed, self._folder = feed, folder
        self._deadline_s = time.monotonic() + _PATIENCE_S

    def checks(self) -> Iterator[Check]:
        before = self._memory_at("before")
        (self._folder / "before").touch()
        holding = self._memory_at("holding")
        self._feed.send(RestartWorkers())
        (self._folder / "holding").touch()
        after = self._memory_at("after")
        if is_shared := any(trial.contended for trial in self._feed.snapshot().trials.latest):
            (self._folder / "shared").touch()  # under MPS, a fault would end that program too
        (self._folder / "after").touch()
        yield from _check_memory(before, holding, after, is_shared)
        state = self._wait(lambda state: state.state == "finished", "its end")
        yield _check_fault(_trials_of(state, "fault"), is_shared)
        yield self._check_time(state, "built_in", "time", "do_bench", 0.05)
        yield self._check_time(state, "tiny", "graph time", "do_bench_cudagraph", 0.25)

    def _wait(self, is_there: Callable[[RunState], bool], what: str) -> RunState:
        while not is_there(state := self._feed.snapshot()):
            if not state.is_live:
                errors = (wording.first_line(trial) for _, trial in state.trials.failures)
                raise GpumonError(f"{state.state}: {next(errors, state.status.reason)}")
            if time.monotonic() > self._deadline_s:
                raise GpumonError(f"it did not reach {what} in {format_duration(_PATIENCE_S)}")
            time.sleep(_INTERVAL_S)
        return state

    def _memory_at(self, gate: str) -> _Memory:
        what = "the test allocation"
        since_s = self._wait(lambda _: (self._folder / f"{gate}.reached").exists(), what).time_s
        state = self._wait(
            lambda now: bool(now.processes.workers) and now.time_s > since_s + _SETTLING_S, what
        )
        worker = next(iter(state.processes.workers.values()))
        return _Memory(
            state.gpus.latest.get(worker.gpu or "", {}).get(metrics.GPU_USED),
            worker.gpu_bytes,
            worker.allocators.get(worker.gpu or "", {}).get(metrics.ALLOCATED),
        )

    def _check_time(
        self, state: RunState, kernel: str, name: str, peer: str, share: float
    ) -> Check:
        winners = (each for each in state.trials.winners() if each.trial.candidate.kernel == kernel)
        if (winner := next(winners, None)) is None or not winner.time_ms:
            why = next(map(wording.first_line, _trials_of(state, kernel)), "")
            return _judged(name, False, why or "it failed when run again")
        peer_ms = float((self._folder / f"{kernel}.ms").read_text())
        off = winner.time_ms / peer_ms - 1
        detail = f"{format_ms(winner.time_ms)} against {peer}'s {format_ms(peer_ms)}"
        detail += f": {off:+.1%}, of {share:.0%} allowed"
        return _judged(name, abs(off) <= share, detail, bool(winner.contended))


def _check_memory(
    before: _Memory, holding: _Memory, after: _Memory, is_shared: bool
) -> list[Check]:
    def rise(name: str, low: float | None, high: float | None, words: str, of_gpu: bool) -> Check:
        if low is None or high is None:
            return Check(name, "absent", "no such figure here", "See docs/readings.md for why.")
        detail = f"{format_size(high - low)} {words.format(format_size(_HELD_BYTES))}"
        holds = abs(high - low - _HELD_BYTES) <= _SLACK_BYTES
        return _judged(name, holds, detail, is_shared and of_gpu)

    more, back = "more for a tensor of {}", "came back when a worker that kept {} was replaced"
    return [
        rise("allocator", before.allocated_bytes or 0, holding.allocated_bytes or 0, more, False),
        rise("driver, process", before.process_bytes, holding.process_bytes, more, False),
        rise("driver, GPU", before.gpu_bytes, holding.gpu_bytes, more, True),
        rise("recycling", after.gpu_bytes, holding.gpu_bytes, back, True),
    ]


def _check_fault(trials: list[Trial], is_shared: bool) -> Check:
    name, (illegal, following) = "illegal access", trials
    if is_shared:
        return _judged(name, False, "not tried", is_disturbed=True)
    if illegal.outcome.status == "ok":
        return _judged(name, False, "a write far out of bounds raised no error")
    is_replaced = following.pid != illegal.pid
    status = wording.status_label(following.outcome.status)
    worker = "a fresh worker" if is_replaced else "the same worker"
    detail = f"{wording.first_line(illegal)}; the next candidate was {status}, in {worker}"
    return _judged(name, is_replaced and following.outcome.status == "ok", detail)
