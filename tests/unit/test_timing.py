"""The rules for repeating, on a clock that the test owns."""

import ctypes
import itertools

import pytest

from gpumon.protocol.records import Finalist
from gpumon.state.winners import within_noise
from gpumon.worker.buffers import fresh_memory_holding
from gpumon.worker.stopwatches import Stopwatch, by_clock, gpu_wait
from gpumon.worker.timing import measure, measure_in_turns


class Machine:
    """Each call of a function says how many milliseconds it took."""

    def __init__(self):
        self.now_ms = 0.0

    def stopwatch(self, run):
        def take(count):
            samples = []
            for _ in range(count):
                samples.append(run())
                self.now_ms += samples[-1]
            return samples

        return Stopwatch("clock", take)

    def measure(self, times_ms, best_ms=None):
        return measure(self.stopwatch(iter(times_ms).__next__), best_ms, lambda: self.now_ms)


def test_warm_up_calls_are_not_counted():
    timing = Machine().measure(itertools.chain([10, 10, 10], itertools.repeat(1)))
    assert (max(timing.samples_ms), timing.spread_ms) == (1, 0)


def test_a_noisy_kernel_is_repeated_more_and_an_outlier_does_not_move_it():
    steady = Machine().measure(itertools.repeat(2))
    noisy = Machine().measure(itertools.cycle([1, 2, 2, 3, 9]))
    assert len(noisy.samples_ms) > 3 * len(steady.samples_ms)
    assert (noisy.median_ms, noisy.spread_ms) == (2, 1)


@pytest.mark.parametrize(("time_ms", "repeats"), [(100, 5), (5000, 3)])
def test_a_slow_kernel_gets_the_fewest_repeats(time_ms, repeats):
    assert len(Machine().measure(itertools.repeat(time_ms)).samples_ms) == repeats


@pytest.mark.parametrize(
    ("time_ms", "repeats", "cut"), [(14, 5, False), (20, 3, True), (60, 3, True)]
)
def test_timing_stops_early_only_when_clearly_slower_than_the_best(time_ms, repeats, cut):
    timing = Machine().measure(itertools.repeat(time_ms), best_ms=10)
    assert (len(timing.samples_ms), timing.cut_short) == (repeats, cut)


@pytest.mark.parametrize("stalled", [{0}, {1}, {2}, {1, 2}, {1, 3, 4}])
def test_stalls_in_the_first_calls_neither_cut_a_candidate_short_nor_move_its_time(stalled):
    times_ms = (5030 if call in stalled else 30 for call in itertools.count())
    timing = Machine().measure(times_ms, best_ms=60)
    assert (timing.median_ms, timing.cut_short) == (30, False)


def test_a_machine_that_slows_down_does_not_change_the_order_of_finalists():
    machine = Machine()
    runs = [lambda ms=ms: ms * (1 + machine.now_ms / 500) for ms in (11, 10)]
    slower, faster = measure_in_turns([*map(machine.stopwatch, runs)], lambda: machine.now_ms)
    assert slower.median_ms / faster.median_ms == pytest.approx(1.1, abs=0.03)


def test_finalists_whose_spread_rivals_their_time_are_timed_again():
    machine, wild = Machine(), itertools.cycle([30, 30, 4000])
    stopwatch = machine.stopwatch(lambda: next(wild) if machine.now_ms < 8000 else 30)
    (timing,) = measure_in_turns([stopwatch], lambda: machine.now_ms)
    assert (timing.median_ms, timing.spread_ms) == (30, 0)


@pytest.mark.parametrize(
    ("other_ms", "spread_ms", "tie"), [(1.01, 0, True), (1.1, 0.01, False), (1.1, 0.5, True)]
)
def test_a_tie_is_a_difference_within_the_noise(other_ms, spread_ms, tie):
    assert within_noise(Finalist(0, 1, spread_ms, 30), Finalist(1, other_ms, spread_ms, 30)) is tie


def test_a_call_too_short_for_the_clock_is_timed_in_a_loop():
    calls = []
    assert len(by_clock(lambda: calls.append(1)).take(50)) == 50
    assert len(calls) > 50


def test_a_candidate_s_native_calls_leave_no_class_for_a_census_to_count():
    def classes_after_a_candidate():
        with fresh_memory_holding(0):
            gpu_wait()
        return set(ctypes._CFuncPtr.__subclasses__())

    before = classes_after_a_candidate()
    assert classes_after_a_candidate() <= before
