"""Properties of the pool's pure parts, under any order of events."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from gpumon.backend.policy import Usage
from gpumon.backend.sweep import rules
from gpumon.backend.sweep.messages import Compare, Measure
from gpumon.backend.sweep.schedule import Schedule
from gpumon.backend.sweep.turns import Turns
from gpumon.protocol.events import Retimed, Trial
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Candidate, Outcome
from gpumon.search.grid import GridSearch
from gpumon.search.strategy import List, Listed

CAUSES = ["cap", "memory", "timeout", "oom_killer", "outside", "crash"]


@given(st.integers(1, 12), st.none() | st.integers(1, 15), st.randoms(use_true_random=True))
def test_each_candidate_gets_one_row_whatever_dies(size, max_trials, generator):
    journal, held, schedule = [], [], Schedule(GridSearch(max_trials))

    def record(job, status):
        outcome = Outcome(status, generator.random())
        journal.append(Trial(0, job.task.candidate, outcome, "measured", "p1", 1))
        schedule.note(journal[-1])

    for _ in range(20_000):
        if schedule.finished:
            break
        step, fresh = generator.random(), generator.random() < 0.5
        if step < 0.02:  # the backend dies, and is resumed
            held, schedule = [], Schedule(GridSearch(max_trials))
            for event in journal:
                schedule.recall(event)
        elif step < 0.5 or not held:
            if job := schedule.take(fresh):
                assert fresh or not job.setbacks
                held.append((job, fresh))
        else:
            job, fresh = held.pop(generator.randrange(len(held)))
            task, status = job.task, "ok"
            if step < 0.65:
                status = rules.verdict(
                    generator.choice(CAUSES), int(not fresh), False, job.setbacks
                )
                job.setbacks += 1
                if status is None or not isinstance(task, Measure | Compare):
                    schedule.give_back(job)
                    continue
            schedule.finish(job)
            if isinstance(task, List):
                end = min(size, task.position + 5)
                found = [Candidate(n, "k", {"s": n % 2}, {}) for n in range(task.position, end)]
                schedule.add(Listed(found, end if end < size else None))
            elif isinstance(task, Measure):
                record(job, status)
            elif isinstance(task, Compare):
                journal.append(Retimed(0, "k", task.candidates[0].shape, "p1", []))
                schedule.note(journal[-1])
    assert schedule.finished
    trials = [event for event in journal if isinstance(event, Trial)]
    assert sorted(trial.candidate.id for trial in trials) == list(
        range(min(size, max_trials or size))
    )
    assert journal[: len(trials)] == trials, "finalists were compared before the sweep ended"
    shapes = Counter(event.shape["s"] for event in journal[len(trials) :])
    assert shapes == {t.candidate.shape["s"]: 1 for t in trials if t.outcome.status == "ok"}


@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from(["shared", "exclusive", None]))))
def test_a_timing_has_the_device_to_itself_and_nobody_starves(steps):
    turns, wanted, holding = Turns(), {}, {}

    def grant():
        for holder in turns.grant():
            holding[holder] = wanted.pop(holder)
        assert "exclusive" not in holding.values() or len(holding) == 1
        assert holding or not wanted

    for holder, access in steps:
        holding.pop(holder, None)
        wanted.pop(holder, None)
        turns.leave(holder)
        if access:
            wanted[holder] = access
            turns.ask(holder, access == "exclusive")
        grant()
    while holding:
        turns.leave(holding.popitem()[0])
        grant()


def test_the_cap_retires_above_it_and_kills_at_one_and_a_half_times():
    limits = Limits(max_rss_bytes=100)
    assert [bool(rules.reason_to_retire(limits, 1, Usage(rss))) for rss in (None, 100, 101)] == [
        0,
        0,
        1,
    ]
    assert [bool(rules.reason_to_kill(limits, 1, Usage(rss))) for rss in (None, 149, 150)] == [
        0,
        0,
        1,
    ]
    assert rules.reason_to_retire(limits, 0, Usage(101)) is None


def test_a_spare_needs_room():
    assert not rules.room_for_spare(1 << 30, 300 << 20)
    assert rules.room_for_spare(8 << 30, 300 << 20)
