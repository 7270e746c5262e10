import pytest

from gpumon.findings.traces import judge_traces
from gpumon.protocol.events import Found, withdrawn
from gpumon.protocol.records import Remedy
from gpumon.units import GIB, MIB, parse_size
from gpumon.views.hindsight import retold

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
    assert retold(LEAK, is_live=True) is LEAK


def test_an_ended_run_s_leak_is_history_and_its_remedy_is_options():
    told = retold(LEAK, is_live=False)
    assert told.message == (
        "Worker 2 leaked 12.1 GiB an hour (1.76 MiB a trial). At that rate, host memory would "
        "have reached its limit of 4.5 GiB in another 12 min (9 min to 18 min)."
    )
    assert told.advice == "To hold it next time: --workers 2 --max-rss 1280M"
    assert parse_size(told.advice.split()[-1]) == LEAK.remedy.max_rss_bytes


@pytest.mark.parametrize("is_live", [True, False])
def test_a_leak_that_is_over_has_no_forecast_or_remedy(is_live):
    told = retold(withdrawn(LEAK), is_live)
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
def test_released_sentences_are_retold(kind, then, now):
    assert retold(Found(0, kind, "s", then), is_live=False).message == now


def test_what_the_judge_says_today_is_retold_too():
    times_s = list(range(0, 7200, 10))
    events = judge_traces(times_s, {"rss": [GIB + s * 100_000 for s in times_s]}, 4 * GIB)
    *_, found = (each for each in events if isinstance(each, Found))
    assert " leaks " in found.message
    message = retold(found, is_live=False).message
    assert " leaked " in message and "would have reached its limit of 4 GiB" in message
