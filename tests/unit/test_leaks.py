import math
import pickle
import random
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from leak_scores import Verdict, judge, score, stored
from traces import HARDER, KNOWN, MIB, Trace, generate

from gpumon.leaks.detector import LeakDetector, Shape

DAY_S = 86400


def watch(curve_mib, duration_s, interval_s=1.0, noise_mib=0.0):
    """The detector after the run, and the times at which its verdict changed."""
    detector, noise, changes_s = LeakDetector(), random.Random(0), []
    for index in range(round(duration_s / interval_s)):
        time_s = index * interval_s
        detector.add(time_s, (curve_mib(time_s) + noise.gauss(0, noise_mib)) * MIB)
        if (detector.leak is not None) != len(changes_s) % 2:
            changes_s.append(time_s)
    return detector, changes_s


def assert_meets_the_targets(traces):
    scores = score(traces, [judge(trace) for trace in traces])
    assert scores.f1 >= 0.98
    assert scores.delay <= 0.15
    assert scores.false_alarms <= 0.05
    assert scores.rate_error <= 0.10


def test_the_stored_traces_meet_the_targets():
    assert_meets_the_targets(stored("synthetic"))


def test_generated_traces_meet_the_targets():
    assert_meets_the_targets(generate(KNOWN, range(25)))


def test_every_labelled_real_series_is_right():
    assert [each.family for each in stored("real") if each.leak != (judge(each).alerts > 0)] == []


def test_harder_shapes_end_with_the_right_verdict():
    traces = generate(HARDER, range(5))
    assert score(traces, [judge(trace) for trace in traces]).f1 >= 0.95


def test_scores_follow_their_definitions():
    times_s = list(range(100))
    leak = Trace("late", times_s, [], leak=True, onset_s=50, bytes_per_s=10)
    flat = Trace("flat", times_s, [], leak=False)
    saw = Trace("saw", times_s, [], leak=False, may_alarm=True)
    silent, withdrawn = Verdict(None, None, 0), Verdict(5, None, 1)

    scores = score(
        [leak, leak, flat, flat, saw], [Verdict(60, 12, 1), withdrawn, silent, withdrawn, withdrawn]
    )

    assert (scores.f1, scores.delay, scores.false_alarms) == (2 / 3, 0.2, 0.5)
    assert scores.rate_error == pytest.approx(0.2)


@pytest.mark.parametrize(("interval_s", "within_s"), [(1, 30), (0.1, 20), (0.01, 20)])
@pytest.mark.parametrize(("every_s", "step_mib"), [(0.2, 8), (0.7, 20), (1.5, 64), (3, 100)])
def test_a_fast_leak_is_found_in_half_a_minute(every_s, step_mib, interval_s, within_s):
    _, changes_s = watch(lambda t: 300 + t // every_s * step_mib, 90, interval_s)
    assert len(changes_s) == 1
    assert changes_s[0] <= within_s


def test_a_compile_loop_is_found_in_a_minute():
    detector, (found_s,) = watch(lambda t: 300 + int(3 * t) * 0.25, 300, noise_mib=0.3)
    assert found_s <= 60
    assert detector.leak.low_bytes_per_s < 0.75 * MIB < detector.leak.high_bytes_per_s


@pytest.mark.parametrize(
    ("curve_mib", "duration_s"),
    [
        (lambda t: 27 + t / 5000, 3000),
        (lambda t: 300 + t / 500, 3000),
        (lambda t: 20 + 40 * min(t, 12), 200),
        (lambda t: 500 + 400 * sum(t > at for at in (100, 200, 300)), 600),
    ],
    ids=["creep", "a few MiB", "a compiler", "three steps"],
)
def test_growth_that_does_not_matter_is_never_a_leak(curve_mib, duration_s):
    assert watch(curve_mib, duration_s, 0.25)[1] == []


def test_the_fourth_of_uneven_steps_makes_a_leak():
    steps = {100: 300, 200: 500, 300: 350, 400: 450, 500: 400, 600: 400}

    def curve_mib(t):
        return 500 + sum(size for at, size in steps.items() if t > at)

    assert 400 < watch(curve_mib, 650, noise_mib=1)[1][0] < 500


def test_the_noisy_tail_of_a_logarithm_is_seldom_taken_for_new_growth():
    traces = generate({"logarithm": HARDER["logarithm"]}, range(25))
    assert sum(judge(trace).alerts > 0 for trace in traces) <= 4


def test_days_of_flatness_delay_nothing_and_take_little_memory():
    onset_s = 3 * DAY_S
    detector, (found_s,) = watch(lambda t: 1000 + max(t - onset_s, 0), onset_s + 600, 2, 1)
    assert 0 < found_s - onset_s < 120
    assert detector.leak.since_s == pytest.approx(onset_s, abs=15)
    assert len(pickle.dumps(detector)) < 20_000


@pytest.mark.parametrize(("stop_s", "within_s"), [(60, 30), (300, 30), (30_000, 600)])
def test_a_leak_that_stops_is_withdrawn_for_good(stop_s, within_s):
    _, (_, withdrawn_s) = watch(lambda t: 1000 + 5 * min(t, stop_s), 2 * stop_s + 100, noise_mib=1)
    assert 0 < withdrawn_s - stop_s <= within_s


@pytest.mark.parametrize("pause_s", [400, 3000])
def test_a_leak_that_resumes_is_reported_again(pause_s):
    resume_s = 2000 + pause_s
    _, changes_s = watch(lambda t: 900 + min(t, 2000) + max(t - resume_s, 0), resume_s + 1000)
    assert len(changes_s) == 3
    assert 0 < changes_s[2] - resume_s < 120


def test_a_restart_withdraws_the_leak_until_it_shows_again():
    detector, (_, withdrawn_s, again_s) = watch(lambda t: 500 + 5 * (t % 300), 550, noise_mib=1)
    assert 300 < withdrawn_s <= 315 < again_s < 360
    assert detector.leak.since_s == pytest.approx(300, abs=5)


def test_teeth_stop_raising_alarms_once_they_have_a_rhythm():
    detector, changes_s = watch(lambda t: 500 + 5 * (t % 300), 6000, noise_mib=1)
    assert max(changes_s) < 630
    assert detector.shape == "sawtooth"


def test_the_level_lies_under_the_teeth_and_the_peak_on_them():
    leak = watch(lambda t: 1000 + t + 10 * (t % 50), 2030)[0].leak
    assert leak.bytes_per_s == pytest.approx(MIB, rel=0.05)
    assert leak.level_bytes == pytest.approx(3030 * MIB, rel=0.02)
    assert leak.peak_bytes == pytest.approx(3520 * MIB, rel=0.02)


@pytest.mark.parametrize(("later_mib_per_s", "duration_s"), [(50, 5200), (0.3, 20_000)])
def test_the_rate_follows_a_change_of_pace(later_mib_per_s, duration_s):
    def curve_mib(t):
        return 1000 + min(t, 5000) + later_mib_per_s * max(t - 5000, 0)

    detector, changes_s = watch(curve_mib, duration_s, noise_mib=1)

    assert len(changes_s) == 1
    assert detector.leak.bytes_per_s == pytest.approx(later_mib_per_s * MIB, rel=0.1)


def test_a_step_does_not_inflate_the_rate():
    detector, changes_s = watch(lambda t: 1000 + t + 5000 * (t > 700), 1000, noise_mib=1)
    assert len(changes_s) == 1
    assert detector.leak.bytes_per_s == pytest.approx(MIB, rel=0.1)


@pytest.mark.parametrize(
    ("shape", "curve_mib", "duration_s"),
    [
        ("too early", lambda t: 100 * t, 10),
        ("steady", lambda t: 1000 - 800 * math.exp(-t / 3), 600),
        ("levelling off", lambda t: 2000 - 1000 * math.exp(-t / 60), 150),
        ("warming up", lambda t: 1000 + t**4 / 2000, 22),
        ("step", lambda t: 1000 + 500 * (t > 400), 600),
        ("spikes", lambda t: 1000 + 3000 * (t % 47 < 2), 600),
        ("sawtooth", lambda t: 1000 + 20 * (t % 40), 600),
        ("falling", lambda t: 2000 - t, 600),
        ("leak", lambda t: 1000 + t, 600),
    ],
)
def test_the_shape_is_named(shape, curve_mib, duration_s):
    assert watch(curve_mib, duration_s, noise_mib=1)[0].shape == shape


def test_the_verdict_is_one_object_between_judgements():
    detector, _ = watch(lambda t: 1000 + t, 600)
    before = detector.leak
    detector.add(600, 1600 * MIB)
    assert detector.leak is before


def test_samples_that_cannot_be_true_are_ignored():
    detector, _ = watch(lambda t: 1000 + t, 600)
    before = pickle.dumps(detector)
    for sample in ((5, MIB), (math.nan, MIB), (math.inf, MIB), (700, math.nan), (700, math.inf)):
        detector.add(*sample)
    assert pickle.dumps(detector) == before


STRETCHES = st.tuples(
    st.integers(1, 150),
    st.sampled_from([0, 0.01, 0.5, 1, 60, DAY_S]),
    st.sampled_from([0, 0, 4096, MIB, 30 * MIB, -MIB]),
    st.sampled_from([0, 0, 500 * MIB, -500 * MIB, -(1 << 50)]),
    st.sampled_from([0, MIB, 100 * MIB]),
)


@settings(max_examples=200)
@given(st.sampled_from([0, 1.8e9]), st.lists(STRETCHES, max_size=8))
def test_any_series_gets_a_coherent_verdict(time_s, stretches):
    detector, noise, value = LeakDetector(), random.Random(0), 300 * MIB
    for count, interval_s, rise, jump, scatter in stretches:
        value += jump
        for _ in range(count):
            time_s, value = time_s + interval_s, max(value + rise, 0)
            detector.add(time_s, value + noise.uniform(0, scatter))
            assert detector.shape in get_args(Shape)
            assert (detector.shape == "leak") == (detector.leak is not None)
            if leak := detector.leak:
                assert 0 < leak.low_bytes_per_s <= leak.bytes_per_s <= leak.high_bytes_per_s
                assert 0 <= leak.level_bytes <= leak.peak_bytes < math.inf
                assert leak.since_s <= time_s
