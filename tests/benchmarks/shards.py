"""Two shards against one, under a real Slurm; and opening 64 recorded shards of an hour each."""

import json
import os
import statistics
import time
from pathlib import Path
from unittest import mock

import cluster
import reference
from msgspec.structs import replace
from support import gpumon, grid_spec
from window import first_picture_s

from gpumon.protocol.events import Retimed, StateChanged
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Finalist
from gpumon.runlog.folder import FORMAT, Meta, RunFolder
from gpumon.sources.opening import open_source
from gpumon.state.winners import Groups

SHARDS, HOUR_S, TRIALS_EACH, WORKERS = 64, 3600, 3600, 4
TASKS, TASK_S = 500, 0.1


def _events(shard, began_s):
    """As a shard's do, they end with its finalists timed again."""
    node = f"node{shard // 8}"
    events = reference.events(HOUR_S, TRIALS_EACH, 60, WORKERS, 1, shard, node, ends=False)
    groups = Groups()
    yield replace(next(events), unix_s=began_s)
    for event in events:
        groups.apply(event)
        yield event
    for group in groups.values():
        finalists = [Finalist(t.candidate.id, t.outcome.time_ms) for t in group.finalists()]
        yield Retimed(HOUR_S, group.kernel, group.shape, "p1", finalists)
    yield StateChanged(HOUR_S, "finished")


def recorded(scratch):
    """Eight nodes of eight shards, each with a GPU, four workers and a trial a second."""
    path = Path(os.environ.get("GPUMON_BENCHMARK_CACHE") or scratch) / f"sweep-of-{SHARDS}"
    if not (path / "done").exists():
        request = replace(reference.REQUEST, parts=SHARDS, limits=Limits(workers=WORKERS))
        RunFolder.create(path, Meta(FORMAT, path.name, time.time(), "test", request))
        began_s = time.time() - HOUR_S
        for n in range(SHARDS):
            events = _events(n, began_s + n / 4)
            reference.store(path / f"shard-{n}", events, request=replace(request, part=n))
        (path / "done").touch()
    return path


def _working_s(folder, name, count):
    """How long the slowest shard ran, and how long after the first one the last one started."""
    spec = grid_spec(folder, TASKS, f"time.sleep({TASK_S})")
    out = folder / name
    gpumon("tune", spec, "--device", "cpu", "--workers", 1, "--slurm", count, "--out", out)
    state = open_source(str(out)).snapshot()
    assert state.trials.statuses == {"ok": TASKS}
    shards = [open_source(part.place).snapshot() for part in state.parts]
    starts_s = [each.began.unix_s for each in shards]
    return max(each.time_s for each in shards), max(starts_s) - min(starts_s)


def _report_s(path):
    began_s = time.monotonic()
    report = json.loads(gpumon("report", path, "--json").stdout)
    assert report["trials"]["total"] == SHARDS * TRIALS_EACH
    return time.monotonic() - began_s


def run(folder):
    if missing := cluster.missing():
        yield f"Two shards against one: skipped, without {', '.join(missing)}"
    else:
        with cluster.running() as slurm, mock.patch.dict(os.environ, slurm.variables):
            one_s, _ = _working_s(folder, "one", 1)
            two_s, queued_s = _working_s(folder, "two", 2)
        yield (
            f"{TASKS} tasks that wait {TASK_S} s: one shard {one_s:.1f} s, two {two_s:.1f} s, "
            f"{two_s / one_s:.2f} of the time; the second was queued for {queued_s:.1f} s longer"
        )
    path = recorded(folder)
    reports_s = [_report_s(path) for _ in range(5)]
    for name, times_s in (
        ("first picture", first_picture_s(path, folder)),
        ("report --json", reports_s),
    ):
        yield (
            f"{SHARDS} shards of an hour, {name}: median {statistics.median(times_s):.2f} s, "
            f"at most {max(times_s):.2f} s"
        )
