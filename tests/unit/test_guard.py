"""The guard's rules, alone and driving a simulated pool."""

import random
from dataclasses import dataclass

from hypothesis import example, given
from hypothesis import strategies as st

from gpumon.backend.sweep.guard import Guard, Situation, WorkerMemory

LIMIT, FRESH, BACKEND = 1000, 40, 30


def seat(number, rest, held=None, warm=FRESH, **flags):
    held = rest if held is None else held
    return WorkerMemory(number, held, held, rest, warm, **flags)


def decide(guard, *seats, now_s=0, wanted=None, peak=10):
    total = BACKEND + sum(each.share_bytes for each in seats)
    return guard.decide(Situation(now_s, total, LIMIT, [*seats], wanted or len(seats), FRESH, peak))


def test_well_under_the_limit_nothing_is_done():
    guard = Guard()
    orders = decide(guard, seat(1, 400), seat(2, 300))
    assert (orders.recycle, orders.dismiss, orders.kill, guard.allowed) == ([], [], None, None)


def test_no_task_is_handed_out_into_the_room_of_an_inspection():
    def tasks(reserved_bytes, busy):
        seats = [seat(1, 440, busy=busy), seat(2, 440)]
        now = Situation(0, 910, LIMIT, seats, 2, FRESH, 15, reserved_bytes=reserved_bytes)
        return Guard().decide(now).tasks

    assert [tasks(0, busy=True), tasks(20, busy=True), tasks(20, busy=False)] == [1, 0, 1]


def test_the_most_swollen_worker_is_recycled_and_no_other():
    guard = Guard()
    assert decide(guard, seat(1, 300), seat(2, 520)).recycle == [2]
    assert decide(guard, seat(1, 300), seat(2, 520, leaving=True, busy=True)).recycle == []
    assert guard.allowed is None


def test_workers_that_a_restart_would_not_shrink_are_made_fewer():
    guard = Guard()
    orders = decide(guard, *(seat(number, 210, warm=205) for number in (1, 2, 3, 4)))
    assert (orders.recycle, guard.allowed) == ([], 3)


def test_a_kill_comes_last_and_only_a_lone_victim_is_blamed():
    orders = decide(Guard(), seat(1, 200), seat(2, 40, 730, busy=True))
    assert (orders.dismiss, orders.kill) == ([1], None)
    orders = decide(Guard(), seat(1, 40, 200, busy=True), seat(2, 40, 730, busy=True))
    assert (orders.kill, orders.is_to_blame) == (2, False)
    orders = decide(Guard(), seat(1, 40, 930, busy=True))
    assert (orders.kill, orders.is_to_blame) == (1, True)


def test_memory_that_is_not_the_worker_s_does_not_get_it_killed():
    now = Situation(0, 990, LIMIT, [seat(1, FRESH, FRESH + 5, busy=True)], 1, FRESH)
    assert Guard().decide(now).kill is None


def test_the_pool_grows_back_and_waits_longer_each_time_that_it_regrets_it():
    guard, now_s, waits = Guard(), 0, []
    for _ in range(4):
        decide(guard, seat(1, 450, warm=450), seat(2, 450, warm=450), now_s=now_s)
        assert guard.allowed == 1
        began_s = now_s
        while guard.allowed:
            now_s += 1
            decide(guard, seat(1, FRESH), now_s=now_s, wanted=2)
        waits.append(now_s - began_s)
    assert waits == [10, 20, 40, 80]


@dataclass
class Simulated:
    rest: int = FRESH
    warm: int | None = None
    held: int = FRESH
    steps_left: int = 0
    leaving: bool = False


@given(st.integers(1, 12), st.integers(1, 120), st.integers(0, 150), st.integers(0, 2**32))
@example(2, 120, 0, 0)  # a candidate that is let in may fill the room exactly
@example(3, 100, 0, 62)
def test_a_leaking_pool_finishes_under_its_limit_with_no_kill(wanted, leak, extra, seed):
    dice, guard, pool = random.Random(seed), Guard(), {}
    peak, done, resizes = leak + extra, 0, 0
    for step in range(3000):
        seats = [
            WorkerMemory(n, w.held, w.held, w.rest, w.warm, w.steps_left > 0, w.leaving)
            for n, w in pool.items()
        ]
        total, before = BACKEND + sum(w.held for w in pool.values()), guard.allowed
        assert total < LIMIT
        orders = guard.decide(Situation(step / 100, total, LIMIT, seats, wanted, FRESH, peak))
        assert orders.kill is None
        resizes += guard.allowed != before
        size = guard.allowed or wanted
        for number, worker in list(pool.items()):
            worker.leaving |= number in (*orders.recycle, *orders.dismiss)
            if worker.steps_left:
                worker.steps_left -= 1
                worker.held = worker.rest + peak
                if not worker.steps_left:
                    worker.held = worker.rest = worker.rest + leak
                    worker.warm, done = worker.warm or worker.rest, done + 1
            elif worker.leaving or number > size:
                del pool[number]
            elif orders.tasks >= 1:
                orders.tasks -= 1
                worker.steps_left = dice.randint(2, 6)
        empty = [number for number in range(1, size + 1) if number not in pool]
        if empty and orders.may_start and orders.tasks >= 1:
            pool[empty[0]] = Simulated()
        if done >= 100:
            break
    assert done >= 100
    assert resizes <= wanted + 2
