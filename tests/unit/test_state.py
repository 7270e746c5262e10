"""The state stays bounded however long a run goes on, and loses nothing that matters."""

import json
import random
import statistics

import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

from gpumon.protocol import events as p
from gpumon.protocol import metrics
from gpumon.protocol.records import Verdict
from gpumon.runlog.packing import pack, unpack
from gpumon.runlog.source import Origin
from gpumon.state.current import CurrentState
from gpumon.state.log import MOST_NOTICES
from gpumon.state.merging.merger import Merger, Piece
from gpumon.state.processes import MOST_ENDED, TOTAL
from gpumon.state.run import RunState
from gpumon.state.steps import compile_steps
from gpumon.views.report import report

ORIGIN = Origin(None, "", "")


def folded(events, kind=RunState):
    state = kind(reference.REQUEST)
    for event in events:
        state.apply(event)
    return state


def merged(*states):
    pieces = [Piece(str(n), "shard", n, f"shard {n}", each) for n, each in enumerate(states)]
    return Merger(reference.REQUEST).merge(pieces)


def steps(count):
    draw = random.Random(0)
    for n in range(count):
        run_ms = 9000.0 if n == 777 else 100 + draw.random()
        yield p.Step(n / 10, n, run_ms, loss=draw.random(), used_bytes=draw.randrange(1 << 30))


def processes(count):
    yield p.Began(0, 1e9, 1, "node")
    for n in range(count):
        yield p.ProcessStarted(n, source := f"p{n}", n + 2, "compiler", "cc")
        yield p.Sample(n, {metrics.RSS: {source: 1 << 30 if n == 5 else 1000 + n}})
        verdict = Verdict("leak", 9.0) if n == 7 else Verdict("steady")
        yield p.Judged(n, {metrics.RSS: {source: verdict}})
        yield p.ProcessEnded(n, source)


def test_ten_times_the_steps_take_no_more_room():
    few, many = folded(steps(6000)), folded(steps(60_000))
    assert len(pack(many)) < 1.5 * len(pack(few))
    assert many.steps.curves["run_ms"].peak == 9000
    assert many.steps.means()["run_ms"] == statistics.fmean(
        s.run_ms for s in steps(60_000) if s.step
    )
    assert (many.steps.count, many.steps.compiling) == (60_000, 1)


@given(st.lists(st.none() | st.sampled_from([1.0, 2.0, 5.0, 40.0]), max_size=40), st.integers(0, 1))
def test_steps_are_averaged_as_if_all_were_kept(times_ms, first):
    given_steps = [p.Step(0, n, run_ms) for n, run_ms in enumerate(times_ms, first)]
    summed, skipped = folded(given_steps).steps, compile_steps(given_steps)
    known = [each for each in times_ms[skipped:] if each is not None]
    assert summed.compiling == skipped
    assert summed.means()["run_ms"] == (statistics.fmean(known) if known else None)


def test_ended_processes_are_bounded_and_the_notable_ones_stay():
    few, many = (report(ORIGIN, folded(processes(n))) for n in (MOST_ENDED, 10 * MOST_ENDED))
    assert (len(few["processes"]), few["omitted_processes"]) == (MOST_ENDED, 0)
    assert len(json.dumps(many)) < 1.1 * len(json.dumps(few))
    pids = [each["pid"] for each in many["processes"]]
    assert len(pids) + many["omitted_processes"] == 10 * MOST_ENDED
    assert {5 + 2, 7 + 2, 10 * MOST_ENDED + 1} <= set(pids) and pids == sorted(pids)
    assert len(many["verdicts"]) == len(pids)


def test_shards_together_keep_no_more_ended_processes_than_one():
    whole = merged(*(folded(processes(MOST_ENDED)) for _ in range(3)))
    assert len(whole.verdicts) == len(whole.processes.known) <= MOST_ENDED
    assert len(whole.processes.known) + whole.processes.omitted == 3 * MOST_ENDED
    assert whole.processes.known["shard 2/p7"].leaks


def test_a_backend_keeps_no_ended_process():
    assert not folded(processes(50), CurrentState).processes.known


def test_routine_events_are_thinned_out_and_rare_ones_stay():
    count = 3 * MOST_NOTICES
    log = folded(p.Notice(n, "retire" if n % 1000 else "crash", "") for n in range(count)).log
    assert len(log.notices) <= MOST_NOTICES and log.notice_count == count
    assert sum(each.kind == "crash" for each in log.notices) == count // 1000
    assert [each.time_s for each in log.notices_after(count - 2)] == [count - 2, count - 1]


def test_a_row_is_all_that_a_new_host_metric_needs(monkeypatch):
    row = metrics.HostMetric("pinned_bytes", metrics.JOB, ("latest", "peak"), "Pinned", True)
    monkeypatch.setattr(metrics, "OF_HOST", (*metrics.OF_HOST, row))
    samples = [
        p.Sample(n, {metrics.RSS: {"p1": 9}, row.name: {metrics.JOB: size}})
        for n, size in enumerate((3, 5, 4))
    ]
    state = unpack(pack(folded(samples)), RunState)
    assert list(state.curves.get(metrics.RSS, "Pinned").values) == [3, 5, 4]
    host = report(ORIGIN, state)["host"]
    assert (host["pinned_bytes"], host["peak_pinned_bytes"]) == (4, 5)
    assert report(ORIGIN, merged(state, state))["host"]["pinned_bytes"] == 8


@pytest.mark.parametrize("part", ["log", "steps", "host"])
def test_a_state_of_another_release_may_lack_a_part_or_have_more(part):
    state = folded(processes(3))
    fields = {name: each for name, each in vars(state).items() if name != part}
    again = unpack(pack(fields | {"a_later_part": [1, 2]}), RunState)
    assert again.curves.get(metrics.RSS, TOTAL).peak == 1002 and len(again.processes.known) == 3
