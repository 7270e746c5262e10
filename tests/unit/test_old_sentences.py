"""Runs from releases that stored sentences, where there are now facts and codes."""

import pytest

from gpumon.findings.kinds import in_hindsight
from gpumon.legacy.sentences import notice_code, state_code
from gpumon.protocol.events import Found, Notice, StateChanged, decode_event, withdrawn
from gpumon.protocol.records import Remedy
from gpumon.state.findings import of_part
from gpumon.units import MIB

LEAK = Found(
    0,
    "leak",
    "Workers",
    "Worker 2 leaks 12.1 GiB an hour (1.76 MiB a trial). At this rate, host memory reaches its "
    "limit of 4.5 GiB in 12 min (9 min to 18 min).",
    "A restart frees it. A cap of 1.25 GiB on 2 workers fits this machine. "
    "The sweep should end first, in 1 min.",
    remedy=Remedy(True, 2, 2, 1280 * MIB),
)


def test_a_finding_that_holds_in_a_live_run_is_left_alone():
    assert in_hindsight(LEAK, is_live=True) == (LEAK.message, LEAK.advice)


def test_an_ended_run_s_leak_is_history():
    told = in_hindsight(LEAK, is_live=False)
    assert told.message == (
        "Worker 2 leaked 12.1 GiB an hour (1.76 MiB a trial). At that rate, host memory would "
        "have reached its limit of 4.5 GiB in another 12 min (9 min to 18 min)."
    )
    assert not told.advice


@pytest.mark.parametrize("is_live", [True, False])
def test_a_leak_that_is_over_has_no_forecast_or_remedy(is_live):
    told = in_hindsight(withdrawn(LEAK), is_live)
    assert (told.message, told.advice) == (
        "Worker 2 leaked 12.1 GiB an hour (1.76 MiB a trial).",
        "",
    )


@pytest.mark.parametrize(
    ("kind", "then", "now"),
    [
        (
            "leak",
            "a leaks.py (PID 7) leaks 1 GiB an hour. Host memory is at its limit of 1.5 GiB.",
            "a leaks.py (PID 7) leaked 1 GiB an hour. Host memory was at its limit of 1.5 GiB.",
        ),
        (
            "allocator_gap",
            "On GPU 0, freed blocks that wait for another stream hold 2 GiB, "
            "and grow by 9 GiB an hour.",
            "On GPU 0, freed blocks that waited for another stream held 2 GiB, "
            "and grew by 9 GiB an hour.",
        ),
        (
            "stall",
            "Worker 1 (PID 7) has been on k i=3 for 40 s, where one usually takes 1 s. It is idle.",
            "Worker 1 (PID 7) was on k i=3 for 40 s, where one usually took 1 s. It was idle.",
        ),
        (
            "runaway",
            "k has taken 3.5 GiB so far, in worker 1.",
            "k had taken 3.5 GiB, in worker 1.",
        ),
        ("throttled", "GPU 0 is slowed by: heat.", "GPU 0 was slowed by: heat."),
    ],
)
def test_released_sentences_are_in_hindsight(kind, then, now):
    assert in_hindsight(Found(0, kind, "s", then), is_live=False).message == now


def test_a_released_line_decodes_and_reads_the_same_in_a_shard():
    found = decode_event(
        b'{"type":"found","time_s":15.4,"kind":"non_finite_loss","series":"Steps","message":'
        b'"The loss is not a finite number from step 4.","advice":"Later steps are wasted.",'
        b'"evidence":{"step":4}}'
    )
    assert in_hindsight(of_part(found, "Rank 1"), is_live=False) == (
        "Rank 1: The loss was not a finite number from step 4.",
        "Later steps were wasted.",
    )


def test_old_reasons_get_the_codes_that_new_events_carry():
    refusal = "Cannot resume: the spec changed. Undo that, or mix old and new results with {}."
    assert state_code(StateChanged(0, "stopped", refusal.format("--allow-changes"))) == (
        "needs_allow_changes"
    )
    died = "The backend died. Everything that it recorded is kept."
    assert state_code(StateChanged(0, "interrupted", died)) == "backend_died"
    assert (
        state_code(StateChanged(0, "interrupted", "Gone.", code="backend_died")) == "backend_died"
    )
    assert state_code(StateChanged(0, "failed", "The job exited with code 1.")) is None
    assert notice_code(Notice(0, "restart", "Worker 1 restarted.", "on request")) == "on_request"
    assert notice_code(Notice(0, "restart", "Worker 1 restarted.", "over the cap")) is None
