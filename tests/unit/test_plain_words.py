"""What the faces say of findings, events and causes is plain, and true when it is read."""

import pytest
import reference
from small_runs import trial

from gpumon.findings.kinds import KINDS, finding
from gpumon.findings.words.leaks import ColumnLeak
from gpumon.protocol import events as p
from gpumon.protocol.records import Footprint, Forecast, Outcome
from gpumon.state.causes import Cause, Causes
from gpumon.state.run import RunState
from gpumon.views import history, memory, output, wording


def leak(level_bytes, is_live):
    forecast = Forecast(level_bytes, 2**20, 2**20, 2**20, 2**30)
    found = finding("x", ColumnLeak("rss"), bytes_per_s=2**20, forecast=forecast, level="alarm")
    return history.ShownFinding(0, found, is_live)


def test_a_headline_forecasts_only_a_limit_that_is_still_ahead():
    said = "rss leaks 3.52 GiB an hour; the limit"
    assert leak(2**29, True).headline == f"{said} is about 9 min away."
    ending = leak(2**29, True)
    ending.found.facts["sweep_ends_in_s"] = 500.0
    assert ending.headline == f"{said} is about 9 min away, but the sweep may end first."
    assert leak(2**31, True).headline == f"{said} has been reached."
    assert leak(2**29, False).headline == "rss leaked 3.52 GiB an hour."


def test_no_event_of_an_ended_run_says_what_will_happen():
    state = RunState(reference.REQUEST)
    state.apply(p.Notice(1, "leak", leak(2**29, True).words.message, series="x"))
    assert "At this rate, it reaches" in history.events(state)[0].message
    state.apply(p.StateChanged(2, "finished"))
    assert history.events(state)[0].message.endswith(
        "would have reached its limit of 1 GiB in 9 min."
    )
    assert output.why_empty(state) == "No output was recorded."
    assert "--with-output" in output.why_empty(state, is_copy=True)


@pytest.mark.parametrize(
    ("first", "rest"),
    [
        ("It took 1.5 GiB.", " Stop."),
        ("It ran `a. B`.", " gpumon waits."),
        ("x.py:2: No", "\nA. B"),
    ],
)
def test_a_first_sentence(first, rest):
    assert wording.first_sentence(first + rest) == first


def test_kinds_and_evidence_have_no_raw_names():
    assert not any("_" in wording.status_label(kind) for kind in KINDS)
    evidence = {"cap": "max_rss", "rss_bytes": 1024, "cpu_percent": 99.7, "waited_s": 90}
    shown = history.ShownFinding(0, p.Found(0, "oom_kill", "x", evidence=evidence), True)
    assert shown.kind == "OOM kill"
    assert shown.evidence == "cap --max-rss · RSS 1 KiB · CPU 100% · waited 1 min 30 s"


def test_tables_say_why_the_total_is_less_than_its_parts():
    state = RunState(reference.REQUEST)
    for event in reference.events(5, 4, 1, 2):
        state.apply(event)
    state.curves.get("rss_bytes", "Total").values[-1] = 1
    assert memory.TOTAL_HELP in memory.verdicts(state, of_processes=True).footnote
    total = memory.process_rows(state)[0]
    assert memory.SHARED_ONCE in [column.text(total) for column in memory.PROCESSES]


def test_a_mean_peak_is_of_the_same_memory_as_its_highest():
    footprints = [Footprint(peak_bytes=n, gpu_peak_bytes=100 * n) for n in (10, 30)]
    causes = Causes().add(trial(1, Outcome("ok", 1.0, footprint=each)) for each in footprints)
    cause = Causes.merge([causes, causes]).kernels["k"]
    assert (cause.mean_peak_bytes, cause.peak_bytes) == (20, 30)
    assert (cause.mean_gpu_peak_bytes, cause.gpu_peak_bytes) == (2000, 3000)
    earlier = Cause("k", {}, 2, peak_bytes=30, peaks_bytes=4040, gpu_peak_bytes=3000)
    assert earlier.mean_peak_bytes is earlier.mean_gpu_peak_bytes is None
