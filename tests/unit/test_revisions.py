"""A trial's final outcome is the same in the state and in its table, however the run is stored."""

import json
import math
import random

import pyarrow as pa
import pytest
import reference
from msgspec.structs import replace
from small_runs import command, timed

from gpumon.protocol import events as p
from gpumon.protocol.records import Finalist, Ruling
from gpumon.runlog.packing import pack
from gpumon.runlog.past import overview
from gpumon.sources.opening import open_source
from gpumon.state.winners import Groups


def trial(number, time_ms, output_class=None):
    one = timed(number, "k", time_ms)
    candidate = replace(one.candidate, id=number, config={"i": number})
    return replace(
        one, candidate=candidate, outcome=replace(one.outcome, output_class=output_class)
    )


def sweep(seed):
    """Some are outvoted, some fail their finals, and the finals' times drift."""
    chance, groups, events = random.Random(seed), Groups(), []

    def record(event):
        events.append(event)
        groups.apply(event)

    for number in range(1, chance.randint(5, 150)):
        is_wrong = number > 2 and chance.random() < 0.3
        record(trial(number, chance.uniform(1, 2) + 3 * (not is_wrong), int(is_wrong)))
    (group,), drift = groups.values(), chance.uniform(0.8, 1.3)
    rulings = [Ruling(None, 0, True), Ruling(None, 1, True, "It disagrees")]
    record(p.CrossChecked(200, "k", group.shape, rulings))
    while group.needs_final:
        ids = [each.candidate.id for each in group.finalists()]
        finalists = [Finalist(each, drift * chance.uniform(4, 4.4), 0.1, 5) for each in ids]
        if len(ids) > 1 and chance.random() < 0.3:
            finalists = [Finalist(chance.choice(ids), error="It broke", status="crashed")]
        record(p.Retimed(201, "k", group.shape, "w", finalists))
    return events


@pytest.mark.parametrize("segment_bytes", [3000, 1 << 40])
@pytest.mark.parametrize("seed", range(12))
def test_the_state_and_the_table_agree_on_every_status_and_on_the_winner(seed, segment_bytes):
    source = open_source(str(reference.store("run", sweep(seed), segment_bytes).path))
    trials, rows = source.snapshot().trials, pa.concat_tables(source.trial_tables()).to_pylist()
    statuses = [row["status"] for row in rows]
    assert trials.statuses == {each: statuses.count(each) for each in statuses}
    assert all(row["checked"] and (row["status"] == "wrong") == row["output_class"] for row in rows)
    (winner,) = trials.winners()
    least = min((row for row in rows if row["status"] == "ok"), key=lambda row: row["time_ms"])
    assert least["id"] == winner.trial.candidate.id
    assert bool(trials.failures) == bool(trials.failed)
    for number, failure in trials.failures:
        assert source.trial(number) == failure
    (line,) = trials.best_so_far.values()
    assert line[-1][1] >= math.log10(least["time_ms"])


def test_a_failed_finalist_is_counted_as_one_though_an_earlier_release_s_overview_has_it_ok():
    events = [trial(number, number) for number in range(1, 40)]
    shape, filler = events[0].candidate.shape, [p.Output(50, "w", "x" * 3000)] * 3
    rejection = [
        p.Retimed(40, "k", shape, "w", [Finalist(1, error="output is 8, not 7")]),
        p.Notice(40, "finalists", "k i=1 cannot win."),
    ]
    run = reference.store("run", [*events, *rejection, *filler], 3000).path
    stale = overview.unpack((run / overview.FILE).read_bytes(), overview.Overview)
    stale.state.trials.statuses, stale.state.trials.failures = {"ok": 39}, []
    (run / overview.FILE).write_bytes(pack(stale))
    command("export", run, "-o", "t.csv")
    for source in (run, "t.csv"):
        report = json.loads(command("report", source, "--json"))
        assert report["trials"] == {"total": 39, "ok": 38, "failed": 1}
        assert report["best"][0]["config"] == {"i": 2}
