"""Telling a leak's line from a busy one, and which finding an inspection explains."""

import random

import pytest
from msgspec.structs import replace

from gpumon.findings.kinds import finding, in_words
from gpumon.findings.sites import LeakSites
from gpumon.findings.words.leaks import HostLeak
from gpumon.probe.site._gpumon_probe.inspector.growth import Floors
from gpumon.protocol.inspection import Inspection, Site, SiteFrame
from gpumon.protocol.records import Request
from gpumon.state.current import CurrentState
from gpumon.state.processes import ProcessState

MIB = 1 << 20
SITE = Site("/a/tune.py", 212, "record", 94 * MIB, 0.94, "heap", stack=(SiteFrame("f", 1, "g"),))
FOUND = Inspection(8, "Worker 2", 2, 20, sites=(SITE,), growth={"heap": 94 * MIB, "python": MIB})
LEAK = finding("Workers", HostLeak("workers", "restart"), bytes_per_s=9 * 2**30 / 3600, pid=8)


def growth(series, times_s=None):
    floors = Floors(times_s or range(len(series)))
    floors.add(series)
    return floors.growth()


@pytest.mark.parametrize("seed", range(50))
def test_only_what_keeps_rising_has_grown(seed):
    chance = random.Random(seed)
    count, size, step = chance.randint(40, 200), chance.randint(1, 99) * MIB, chance.randint(1, 999)
    passing = [chance.choice([0, chance.randrange(size)]) * bool(n % 4) for n in range(count)]
    full_at, stepped_at = chance.randrange(1, count * 6 // 10), chance.randrange(count)
    assert growth(passing) == growth([size * bool(n) for n in range(count)]) == 0
    assert growth([size * min(n, full_at) for n in range(count)]) == 0
    assert growth([size * (n >= stepped_at) for n in range(count)]) == 0
    leak = [step * n + each for n, each in enumerate(passing)]
    assert growth(leak) == pytest.approx(step * count, rel=0.25)


def test_a_pause_does_not_take_up_the_window():
    times_s = [n + 1000 * (n > 5) for n in range(60)]
    assert growth([min(n, 20) for n in range(60)], times_s) == 0 < growth(range(60), times_s)


@pytest.fixture
def sites():
    current = CurrentState(Request(None, "", ""))
    worker = ProcessState("p2", 8, "worker", "worker", number=2)
    sites = LeakSites(current)
    sites.current, sites.worker = current, worker
    return sites


def test_a_leak_gets_the_line_of_its_own_process_and_side(sites):
    assert sites.is_due(LEAK)
    sites.note(sites.worker, FOUND)
    named = sites.added_to(LEAK)
    assert in_words(named).message == (
        "Workers leak 9 GiB an hour; 94% is allocated at tune.py:212, in record()."
    )
    assert (named.region, named.sites[0].stack) == ("heap", ()) and not sites.is_due(named)
    others = [
        replace(LEAK, series="Main", pid=9),
        replace(LEAK, series="GPU 0", evidence={"gpu": "a"}),
        replace(LEAK, series="memfd", region="shared"),
        replace(LEAK, series="Compilers", bytes_per_s=1e12),  # far more than was seen
    ]
    assert [sites.added_to(each) for each in others] == others


def test_a_leak_that_the_tracer_slows_has_not_levelled_off(sites):
    levelled = replace(LEAK, active=False, has_levelled=True)
    sites.steadied([LEAK])
    sites.note_start(sites.worker)
    assert sites.steadied([levelled]) == [LEAK]
    sites.note(sites.worker, FOUND)
    assert sites.steadied([]) == [LEAK]
    sites.current.time_s += 60
    assert sites.steadied([]) == [levelled] and sites.added_to(levelled).sites
    assert not sites.added_to(LEAK).sites and sites.is_due(LEAK)
