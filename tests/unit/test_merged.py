"""Several sources read as one run."""

import json
import math

import numpy as np
import pytest
import reference
from msgspec.structs import replace

from gpumon.errors import InputError
from gpumon.protocol import events as p
from gpumon.protocol import metrics
from gpumon.protocol.commands import Pause
from gpumon.protocol.records import Candidate, Finalist, Gpu, Job, Outcome, Request
from gpumon.runlog.folder import FORMAT, Meta, RunFolder, Summary
from gpumon.runlog.journal import JournalWriter
from gpumon.runlog.packing import pack, unpack
from gpumon.runlog.parts import summary_of
from gpumon.sources.opening import open_source, open_sources
from gpumon.state.run import RunState
from gpumon.views.report import report

NOON = 1_700_000_000.0


def parent(path, count):
    RunFolder.create(
        path, Meta(FORMAT, "sweep", NOON, "test", replace(reference.REQUEST, parts=count))
    )
    return path


def shard(path, index, events, **options):
    request = replace(RunFolder.open(path).meta.request, part=index)
    return reference.store(path / f"shard-{index}", events, request=request, **options)


def opening(host, unix_s=NOON, model="A100", time_s=0):
    gpus = [
        Gpu(f"GPU-{host}", 0, model, visible=True),
        Gpu(f"GPU-{host}-x", 1, model, visible=False),
    ]
    yield p.Began(time_s, unix_s, 9, host, 1000)
    yield p.GpusFound(time_s, gpus)
    yield p.Planned(time_s, "k", "k.py", "cuda", model, "measured", ["k"], 2, True, {})
    yield p.ProcessStarted(time_s, "p1", 10, "worker", "worker")


def held(time_s, size):
    return p.Sample(time_s, {metrics.RSS: {"p1": size}})


def trial(time_s, number, time_ms):
    outcome = Outcome("ok", time_ms, 0.0, 10) if time_ms else Outcome("failed", error="no")
    return p.Trial(time_s, Candidate(number, "k", {}, {"i": number}), outcome, "measured", "p1", 10)


def final(time_s, times_ms):
    return p.Retimed(
        time_s, "k", {}, "p1", [Finalist(n, ms, 0.0, 10) for n, ms in times_ms.items()]
    )


def ended(time_s, state="finished", reason=None):
    return p.StateChanged(time_s, state, reason)


def points(series):
    pairs = zip(series.times_s, series.values, strict=True)
    return [(time_s, None if math.isnan(value) else value) for time_s, value in pairs]


def rows(source, numbers=None):
    return [row for table in source.trial_tables(numbers) for row in table.to_pylist()]


def test_winners_are_the_best_second_timings_of_each_model(tmp_path):
    path = parent(tmp_path / "run", 3)
    shard(path, 0, [*opening("a"), trial(1, 0, 1.0), final(2, {0: 3.0}), ended(3)])
    shard(
        path,
        1,
        [*opening("b"), trial(1, 1, 2.0), trial(1, 3, 2.1), final(2, {1: 2.0, 3: 2.01}), ended(3)],
    )
    shard(path, 2, [*opening("c", model="H100"), trial(1, 2, 5.0), final(2, {2: 5.0}), ended(3)])
    source = open_source(str(path))
    document = report(source.origin, source.snapshot())
    best = [(e["device_name"], e["config"], e["time_ms"], e["ties"]) for e in document["best"]]
    assert best == [("A100", {"i": 1}, 2.0, [{"i": 3}]), ("H100", {"i": 2}, 5.0, [])]
    assert [(gpu["host"], gpu["index"]) for gpu in document["gpus"]] == [
        ("a", 0),
        ("b", 0),
        ("c", 0),
    ]
    assert (document["run"]["candidates"], document["trials"]["total"]) == (6, 4)


def test_memory_is_summed_by_host_on_one_clock_that_skips_the_queue(tmp_path):
    path = parent(tmp_path / "run", 2)
    shard(path, 0, [*opening("a"), held(1, 10), held(5, 20), ended(8)])
    requeued = [*opening("b", NOON + 9000, time_s=4.5), held(5.5, 7), trial(6, 1, 1.0), ended(6.5)]
    shard(
        path,
        1,
        [
            *opening("a", NOON + 2),
            held(1, 100),
            trial(2, 0, 1.0),
            ended(4, "interrupted"),
            *requeued,
        ],
    )
    source = open_source(str(path))
    state = source.snapshot()
    assert points(state.curves.of(metrics.RSS)["a"]) == [
        (1, 10),
        (3, 110),
        (5, 120),
        (6, 20),
        (8, None),
    ]
    assert points(state.curves.of(metrics.RSS)["b"]) == [(9, 7), (10, None)]
    assert (state.time_s, state.host.peak_total_bytes, state.limit_bytes) == (10, 120, None)
    assert state.beginnings == [(0, NOON), (8, NOON + 9000)]
    assert [(e["time_s"], e["shard"], e["host"]) for e in rows(source)] == [
        (4, 1, "a"),
        (9.5, 1, "b"),
    ]


def test_every_shards_state_is_shown_and_the_worst_is_the_runs(tmp_path):
    path = parent(tmp_path / "run", 5)
    shard(path, 0, [*opening("a"), ended(1)])
    shard(path, 1, [*opening("a"), ended(1, "failed", "Workers cannot start.")])
    shard(path, 2, opening("a"))
    (shard(path, 3, opening("a")).path / "meta.json").write_text("{")
    state = open_source(str(path)).snapshot()
    assert [part.state for part in state.parts] == [
        "finished",
        "failed",
        "interrupted",
        "failed",
        "absent",
    ]
    assert (state.state, state.status.reason) == (
        "failed",
        "Shard 1 (and 1 more): Workers cannot start.",
    )
    assert summary_of(RunFolder.open(path)).state == "failed"


def test_trials_keep_their_numbers_while_shards_go_on(tmp_path):
    path = parent(tmp_path / "run", 2)
    folders = [shard(path, n, [*opening("a"), trial(1, n, 1.0)]) for n in range(2)]
    locks = [open(folder.lock()) for folder in folders]  # noqa: SIM115, PTH123
    for folder in folders:
        folder.write_summary(Summary("running", pid=9))
    source = open_source(str(path))
    first = source.snapshot()
    for index, event in ((1, trial(2, 2, None)), (0, trial(3, 3, 0.5))):
        journal = JournalWriter(folders[index].journal)
        journal.append(event)
        journal.close()
        state = source.snapshot()
    assert [(row["trial"], row["id"]) for row in rows(source)] == [(1, 0), (2, 1), (3, 2), (4, 3)]
    assert [row["trial"] for row in rows(source, range(3, 5))] == [3, 4]
    assert state.trials.failures == [(3, source.trial(3))] and list(state.curves.dots.numbers) == [
        1,
        2,
        3,
        4,
    ]
    assert (state.state, first.done, len(first.curves.dots.times_s)) == ("running", 2, 2)
    for lock in locks:
        lock.close()
    assert [batch.state.state for batch in source.batches()] == ["interrupted"]


def test_sealed_shards_agree_in_state_tables_events_closeups_and_copies(tmp_path):
    path = parent(tmp_path / "run", 2)
    for n in range(2):
        events = reference.events(120, 150, 4, 2, 1, n, f"node{n}")
        shard(path, n, [replace(next(events), unix_s=NOON + 10 * n), *events], segment_bytes=80_000)
    source = open_source(str(path))
    state, table = source.snapshot(), rows(source)
    assert [row["trial"] for row in table] == list(range(1, 301))
    for time_s, number in zip(state.curves.dots.times_s, state.curves.dots.numbers, strict=True):
        assert table[int(number) - 1]["time_s"] == pytest.approx(time_s)
    assert state.trials.failures and all(
        source.trial(n) == each for n, each in state.trials.failures
    )
    assert state.curves.of(metrics.RSS)["node1"].peak > reference.SPIKE_BYTES - reference.GIB

    events, replayed = list(source.events()), RunState(source.request)
    for event in events:
        replayed.apply(event)
    assert np.diff([event.time_s for event in events]).min() >= 0
    assert (replayed.state, replayed.trials.statuses) == ("finished", state.trials.statuses)
    assert (
        replayed.processes.known.keys() == state.processes.known.keys()
        and len(state.processes.known) == 12
    )

    closeup = source.closeup(20, 30, list(state.trials.kernels))
    assert [round(time_s) for time_s in closeup.series["rss_bytes"]["node1"].times_s] == list(
        range(19, 31)
    )
    sent = unpack(pack(state), RunState)
    assert json.dumps(report(source.origin, sent)) == json.dumps(report(source.origin, state))
    named = open_sources([str(path / "shard-1"), str(path / "shard-0")])
    assert rows(open_source(str(named.store(tmp_path / "stored").path))) == table


def test_files_of_one_job_lie_side_by_side(tmp_path):
    def log(name, *events):
        request = Request(None, "", "", job=Job(name, ""))
        return str(reference.store(tmp_path / name, [*events, ended(9)], request=request).path)

    def columns(**sizes):
        return p.Sample(1, {metrics.TRACE: sizes})

    leak = p.Found(2, "leak", "heap", "heap leaks.")
    names = [
        log("a", p.Began(0, NOON, None, ""), columns(heap=1, rss=2), leak),
        log("b", p.Began(0, NOON + 5, None, ""), columns(rss=3)),
        log("c", trial(4, 0, 1.0)),
    ]
    source = open_sources(names)
    state = source.snapshot()
    starts = {name: points(series)[0] for name, series in state.curves.of(metrics.RSS).items()}
    assert starts == {"heap": (1, 1), "a: rss": (1, 2), "b: rss": (6, 3)}
    assert list(state.findings) == [("leak", "heap")] and state.done == 1
    stored = open_source(str(source.store(tmp_path / "stored").path)).snapshot()
    assert stored.curves.of(metrics.RSS).keys() == state.curves.of(metrics.RSS).keys()
    with pytest.raises(InputError, match="live"):
        source.send(Pause())


def test_shards_that_do_not_belong_together_are_warned_of(tmp_path):
    first, second = parent(tmp_path / "a", 2), parent(tmp_path / "b", 2)
    for run, version in ((first, "8"), (second, "9")):
        identity = {"triton": version}
        plan = p.Planned(0, "k", "k.py", "cuda", "A100", "measured", ["k"], 2, True, identity)
        shard(run, 0, [*opening("a"), plan])
    source = open_source(str(tmp_path))
    assert [part.label for part in source.snapshot().parts] == ["shard 0", "shard 0 (2)", "shard 1"]
    twice, differing = source.damage.warnings
    assert "shard 0 is there twice" in twice and "differ in triton" in differing
