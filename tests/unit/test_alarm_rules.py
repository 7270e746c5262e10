"""When growth is an alarm, how often it is sent, and what it says."""

import math
import operator
import random

import pytest
from alarm_scores import at_factor, recordings, replay
from msgspec.structs import replace
from support import GIB, MIB

from gpumon.findings.judge import Judge
from gpumon.findings.kinds import (
    by_urgency,
    finding,
    first_alarm_s,
    in_hindsight,
    in_words,
    level_of,
)
from gpumon.findings.log import FindingLog, terminal_line
from gpumon.findings.lookups import Lookups
from gpumon.findings.traces import judge_trace
from gpumon.findings.words import caps, host, jobs, leaks
from gpumon.protocol import events as p
from gpumon.protocol import metrics
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Candidate, Forecast, Gpu, Job, Outcome, Request, Setup
from gpumon.state.findings import Findings
from gpumon.views import history

RECORDINGS, NAME = recordings(), operator.attrgetter("name")
SHAPES = {
    "steady": lambda x: x,
    "quadratic": lambda x: x * x,
    "doubling": lambda x: (4**x - 1) / 3,
    "slowing": math.sqrt,
    "steps": lambda x: int(8 * x) / 8,
    "teeth": lambda x: 0.85 * x + 0.15 * (15 * x % 1),
}


class Watched:
    """A job of one process and one GPU of 2,000 MiB, a second at a time."""

    def __init__(self, limit_mib=2000, job=Job("job", ""), lookups=Lookups(), **limits):  # noqa: B008
        limits = Limits(max_total_bytes=limit_mib * MIB, **limits)
        self.judge = Judge(Request(None, "", "", limits=limits, job=job), lookups)
        self.findings, self.alarms, self.said, self.time_s = Findings(), [], [], 0
        self.log = FindingLog(
            lambda: self.time_s, self.record, self.findings, self.alarms.append, self.judge.current
        )
        self.judge.apply(p.Planned(0, "k", "k", "cuda", "", "measured", ["k"], 100, True, {}))
        self.judge.apply(p.GpusFound(0, [Gpu("G", 0, "Small", 2000 * MIB)]))
        self.judge.apply(p.ProcessStarted(0, "p1", 7, "main", "python"))

    def record(self, event):
        self.judge.apply(event)
        if isinstance(event, p.Found):
            self.said.append(in_words(event).message)

    def hold(self, host_mib, gpu_mib=0, free_mib=None):
        self.time_s += 1
        size = int(host_mib * MIB)
        values = {"rss_bytes": {"p1": size}, "pss_bytes": {"job": size}, "cpu_percent": {"p1": 99}}
        if free_mib:
            values[metrics.AVAILABLE] = {metrics.HOST: free_mib * MIB}
        self.judge.apply(p.Sample(self.time_s, values))
        self.judge.apply(p.Sample(self.time_s, {"gpu_used_bytes": {"G": int(gpu_mib * MIB)}}))
        self.log.update(self.judge.findings())

    def play(self, sizes_mib):
        for size in sizes_mib:
            self.hold(size)
        return self

    @property
    def leak(self):
        return self.findings["leak", "Main"].found


def ramp(start, end, seconds):
    return [start + (end - start) * (second + 1) / seconds for second in range(seconds)]


@pytest.mark.parametrize("seconds", [30, 400])
@pytest.mark.parametrize("shape", SHAPES)
def test_growth_that_will_reach_a_limit_is_an_alarm_in_half_of_the_time(shape, seconds):
    noise = random.Random(0)
    sizes = [200 + 1800 * SHAPES[shape](t / seconds) + noise.gauss(0, 1) for t in range(seconds)]
    on_host, on_gpu = Watched().play(sizes), Watched()
    for size in sizes:
        on_gpu.hold(100, size)
    column = judge_trace("a", enumerate(size * MIB for size in sizes), seconds - 1, 2000 * MIB)
    in_file = [each for each in column if isinstance(each, p.Found) and each.level == "alarm"]
    for alarms in (on_host.alarms, on_gpu.alarms, in_file):
        assert alarms[0].alarm_s <= seconds / 2
    assert {each.series for each in on_host.alarms} == {"Main"}
    assert len(on_host.alarms) <= 5


@pytest.mark.parametrize("seed", range(12))
def test_nothing_short_that_stays_within_a_quarter_of_its_limit_is_an_alarm(seed):
    rng, sizes = random.Random(seed), [20]
    while len(sizes) < 400:
        sizes += ramp(sizes[-1], rng.uniform(20, 500), rng.choice([1, 5, 30, 120]))
    assert not Watched().play(sizes).alarms


def test_a_surge_ends_with_its_process_and_passes_to_no_one_else():
    run = Watched().play(ramp(100, 1000, 10))
    run.judge.apply(p.ProcessEnded(run.time_s, "p1"))
    run.log.update(run.judge.findings())
    assert [each.series for each in run.alarms] == ["Main"] and not run.leak.has_levelled


@pytest.mark.parametrize("seconds", [12, 100])
@pytest.mark.parametrize("teardown_s", [1, 6])
def test_a_leak_that_is_freed_as_its_job_exits_has_not_levelled_off(seconds, teardown_s):
    run = Watched().play(ramp(100, 1500, seconds) + ramp(1500, 400, teardown_s) + [400] * 8)
    assert not run.leak.active and not run.leak.has_levelled


def test_a_cache_under_tall_spikes_has_levelled_off():
    sizes = ramp(100, 450, 80) + [450] * 100
    run = Watched(8000).play(size + 600 * (t % 7 == 0) for t, size in enumerate(sizes))
    assert run.leak.has_levelled


def test_a_jump_is_no_alarm_however_large():
    assert not Watched().play([100] * 20 + [1500] * 60).findings


def test_a_cache_is_a_calm_note_and_then_no_leak():
    run = Watched().play(ramp(100, 450, 60))
    assert run.leak.level == "note" and "or only warm-up" in in_words(run.leak).message
    run.play([450] * 60)
    assert not run.alarms and not run.leak.active and run.leak.alarm_s is None
    message, advice = in_hindsight(run.leak, is_live=False)
    assert message.endswith("then levelled off.") and "leak" not in message and not advice


@pytest.mark.parametrize(("limit_bytes", "by_s"), [(None, 1300), (64 * GIB, 1300), (2**43, 90000)])
def test_a_slow_leak_is_an_alarm_in_the_end_and_later_the_more_room_it_has(limit_bytes, by_s):
    times_s = range(0, by_s, 5 if by_s < 2000 else 60)
    events = judge_trace("a", [(t, GIB + 500_000 * t) for t in times_s], times_s[-1], limit_bytes)
    *_, last = (each for each in events if isinstance(each, p.Found))
    assert 0.9 * by_s < last.alarm_s < by_s


def test_warm_up_is_given_twice_the_room_and_is_then_forgotten():
    def started():
        run = Watched()
        run.judge.apply(p.Began(0, 0, 1, "box"))
        return run

    run = started().play(ramp(100, 1000, 30))
    run.judge.apply(p.WarmedUp(run.time_s + 2, "p1"))
    assert not run.play(ramp(1000, 1100, 5)).alarms
    assert run.play(ramp(1100, 1500, 20)).alarms
    assert 20 <= started().play(ramp(100, 2000, 30)).alarms[0].time_s <= 22


def test_warm_up_that_keeps_coming_back_hides_no_leak():
    run = Watched()
    for size in ramp(100, 1050, 100):
        run.hold(size)
        run.judge.apply(p.WarmedUp(run.time_s, "p1"))
    assert run.alarms


def test_pages_of_files_fill_no_room():
    sizes = ramp(100, 1900, 120)
    run = Watched(lookups=Lookups(droppable_bytes=lambda: int((sizes[run.time_s - 1] - 90) * MIB)))
    assert not run.play(sizes).alarms


def test_an_alarm_comes_again_as_time_runs_out_and_when_it_returns():
    run = Watched().play(ramp(100, 1800, 600))
    first, second = (each.forecast.reached_in_s(each.bytes_per_s) for each in run.alarms)
    assert second < first / 3
    run.play([100] * 60 + ramp(100, 1000, 300))
    assert len(run.alarms) == 3 and run.leak.alarm_s == run.alarms[0].time_s


def test_a_gpu_that_is_full_is_an_alarm_again():
    run = Watched()
    for size in [*ramp(200, 2000, 60), 2000, 2000]:
        run.hold(100, size)
    assert [each.forecast.level_bytes >= 2000 * MIB for each in run.alarms] == [False, True]


def test_memory_that_rises_and_falls_by_design_stops_being_an_alarm():
    assert len(Watched().play(ramp(100, 1200, 12) * 40).alarms) <= 2


def test_a_finding_that_comes_and_goes_is_sent_ever_more_seldom_but_not_lost():
    run, nan = Watched(), finding("Steps", jobs.NonFiniteLoss(1))
    for run.time_s in range(600):
        run.log.update([nan] * (run.time_s % 2))
    assert [each.time_s for each in run.alarms] == [1, 11, 31, 71, 151, 311]
    for run.time_s in range(600, 700):
        run.log.update([nan])
    assert len(run.alarms) == 7


@pytest.mark.parametrize(
    ("full_s", "said"), [(170, "should"), (130, "should"), (103, "may"), (70, None)]
)
def test_a_sweep_that_will_end_first_says_so_and_wakes_nobody(full_s, said):
    """It ends at 100 s."""
    run = Watched(job=None, guard=False)
    run.judge.apply(p.StateChanged(0, "running"))
    for size in ramp(100, 2000, full_s)[:60]:
        outcome, candidate = Outcome("ok", 1), Candidate(0, "k", {}, {})
        run.judge.apply(p.Trial(run.time_s, candidate, outcome, "measured", "p1", 7))
        run.hold(size)
    message = in_words(run.alarms[0] if run.alarms else run.leak).message
    assert bool(run.alarms) == (said != "should")
    assert f"The sweep {said} end first" in message if said else "sweep" not in message
    assert "sweep" not in history.in_past(p.Notice(0, "leak", message, series="Main")).message


def test_growth_is_counted_afresh_in_a_sweep_s_finals():
    run = Watched(job=None, guard=False)
    run.judge.apply(p.StateChanged(0, "running"))
    for size in ramp(100, 1100, 100):
        outcome, candidate = Outcome("ok", 1), Candidate(0, "k", {}, {})
        run.judge.apply(p.TrialStarted(run.time_s, candidate, "p1"))
        run.judge.apply(p.Trial(run.time_s, candidate, outcome, "measured", "p1", 7))
        run.hold(size)
    assert not run.play(ramp(1100, 1300, 20)).alarms
    assert run.play(ramp(1300, 1500, 20)).alarms


@pytest.mark.parametrize(
    ("free_mib", "said"), [(5000, "its limit of 1.95 GiB"), (1000, "the 1000 MiB that other")]
)
def test_a_forecast_says_which_limit_it_meets(free_mib, said):
    run = Watched()
    for size in range(100, 700, 10):
        run.hold(size, free_mib=free_mib - size)
    assert said in in_words(run.leak).message


def test_the_soonest_harm_ranks_first():
    run = Watched(limit_mib=4000)
    for second in range(400):
        run.hold(100 + 4 * second, 100 + max(0, second - 300) * 12)
    run.log.post(finding("--max-rss", caps.CapBreach("max_rss", "fresh")))
    ranked = [(each.found.series, each.found.level) for each in by_urgency(run.findings)]
    assert ranked == [("GPU 0", "alarm"), ("Main", "alarm"), ("--max-rss", "note")]


def test_a_noisy_leak_s_rate_holds_still_in_the_text():
    noise = random.Random(1)
    run = Watched(limit_mib=9000).play(300 + t + noise.gauss(0, 6) for t in range(600))
    assert len(run.said) > 20 and len({each.partition(" an hour")[0] for each in run.said}) <= 4


@pytest.mark.parametrize(
    ("facts", "mark"),
    [(jobs.HostBound(2, 1, 1), None), (jobs.NoProbe(), "Note:"), (jobs.NonFiniteLoss(1), "▲")],
)
def test_the_terminal_has_alarms_and_gpumon_s_own_failures(facts, mark):
    events = []
    FindingLog(lambda: 1.0, events.append, Findings()).post(finding("s", facts))
    line = terminal_line(events[1], events[0])
    assert (line and line.split()[0]) == mark


def test_an_old_run_s_leak_has_the_level_of_its_last_forecast():
    def old(limit_bytes):
        forecast, findings = Forecast(GIB, MIB, MIB, MIB, limit_bytes), Findings()
        findings.apply(p.Found(600, "leak", "s", "x", evidence={"since_s": 0}, forecast=forecast))
        (each,) = findings.values()
        return level_of(each.found), first_alarm_s(each)

    assert (old(2 * GIB), old(64 * GIB)) == (("alarm", 600), ("note", None))


def test_a_plain_job_hears_nothing_of_workers_candidates_or_options_that_it_has():
    job = Job("job", "", on_limit="stop", restarts=2)
    run = Watched(job=job, max_rss_bytes=GIB).play(ramp(100, 1500, 60))
    setup = run.leak.setup
    assert setup == Setup(False, False, ("--max-rss", "--max-total", "--restarts", "--on-limit"))
    others = [
        *(host.NearLimit(1, 2, "max_total", at) for at in ("restart", "no_restart", "stop")),
        *(caps.CapBreach("max_rss", why) for why in ("no_pool", "unseen")),
        *(caps.CapBreach("max_total", why) for why in ("no_action", "still_over")),
        caps.CapBreach("max_gpu_memory", "no_pool"),
        host.OomKill(1, None, None, False),
        leaks.UnownedGpuLeak("GPU 0", True),
        leaks.AllocatorGap("GPU 0", 1.0),
    ]
    for found in (run.leak, *(replace(finding("s", each), setup=setup) for each in others)):
        for is_live in (True, False):
            advice = in_hindsight(found, is_live).advice
            assert not any(word in advice for word in ("worker", "candidate", "--")), advice


@pytest.mark.parametrize("healthy", [each for each in RECORDINGS if each.onset_s is None], ids=NAME)
def test_a_healthy_program_s_first_minutes_raise_no_alarm(healthy):
    assert not replay(healthy.samples[:300], 4 * healthy.healthy_peak_bytes).alarms_s


def test_real_leaks_that_take_10_s_to_reach_their_limit_are_alarms_in_half_of_the_time():
    runs = [(each, at_factor(each, 2)) for each in RECORDINGS if each.onset_s is not None]
    shares = {
        each.name: run.share_left(each.onset_s)
        for each, run in runs
        if run.reached_s and run.reached_s - each.onset_s >= 10
    }
    assert len(shares) >= 10 and min(shares.values()) >= 0.5, shares
