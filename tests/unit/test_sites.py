"""Telling a leak's line from a busy one, and which finding an inspection explains."""

import random
import sys
from collections import Counter

import pytest
from msgspec.structs import replace

from gpumon.backend.inspection_order import TraceDetail
from gpumon.findings.kinds import finding, in_words
from gpumon.findings.sites import LeakSites
from gpumon.findings.words.inspections import summary
from gpumon.findings.words.leaks import HostLeak
from gpumon.probe.site._gpumon_probe.inspector.growth import Floors
from gpumon.probe.site._gpumon_probe.inspector.reading import _untraced, _without_turnover
from gpumon.probe.site._gpumon_probe.inspector.sites import Code, plain_name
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


def test_a_library_s_scattered_growth_is_named_by_the_call_that_it_is_under():
    code = Code({"standard": "/lib", "cwd": "/", "loaded": [], "path": sys.path})
    cache, loop = (pytest.__file__, 501, "cached"), (pytest.__file__, 9, "main")
    lines = [(pytest.__file__, 20 + n, "build") for n in range(10)]
    assert code.trunk([((each, cache, loop), 10) for each in lines] + [((loop,), 5)]) == cache
    assert code.trunk([((each, cache, loop), 10) for each in lines[:3]]) is code.trunk([]) is None


def test_a_line_that_grows_far_faster_than_its_process_is_a_queue():
    queue, leak = ((name, None, {"python": n * MIB}) for name, n in (("q", 300), ("l", 30)))
    for measured_bytes, named in ((32 * MIB, [leak]), (0, [queue, leak]), (9999, [queue, leak])):
        measured = Counter(anonymous=measured_bytes)
        assert _without_turnover([queue, leak], measured) == named


def test_what_an_allocator_other_than_glibc_s_gave_counts_once():
    measured = Counter(anonymous=50 * MIB, resident=50 * MIB)
    assert _untraced(measured, {"heap": 50 * MIB}, has_memray=True) == {"heap": 50 * MIB}


def test_small_objects_are_left_out_only_on_a_retry_of_a_leak_in_other_memory():
    assert TraceDetail.of({"heap"}, is_retry=True) == (True, False)
    assert TraceDetail.of({"python"}, is_retry=True) == (False, True)
    for regions, is_retry in (({"heap"}, False), ({"heap", None}, True), (set(), True)):
        assert TraceDetail.of(regions, is_retry) == (True, True)


def test_growth_that_has_no_line_is_still_told():
    assert summary(replace(FOUND, sites=())).endswith("grew by 94 MiB in malloc's heap, in use.")
    assert summary(replace(FOUND, sites=(), growth={"heap": MIB})).endswith("grew steadily.")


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


def test_a_leak_that_outgrows_what_was_seen_is_due_again(sites):
    sites.note(sites.worker, FOUND)
    assert sites.added_to(LEAK).sites
    faster = replace(LEAK, bytes_per_s=1e12)
    assert sites.added_to(faster) == faster and sites.is_due(faster)


def test_a_trace_that_saw_only_noise_names_no_region_and_is_tried_again(sites):
    noise = replace(SITE, bytes=8000, share=0.03)
    sites.note(sites.worker, replace(FOUND, sites=(noise,), growth={"mapped": MIB // 2}))
    assert sites.added_to(LEAK) == LEAK and sites.is_due(LEAK)


def test_a_leak_that_the_tracer_slows_has_not_levelled_off(sites):
    levelled = replace(LEAK, active=False, has_levelled=True)
    sites.steadied([LEAK])
    sites.note_start(sites.worker)
    assert sites.steadied([replace(LEAK, region="mapped")]) == sites.steadied([levelled]) == [LEAK]
    sites.note(sites.worker, FOUND)
    assert sites.steadied([]) == [LEAK]
    sites.current.time_s += 60
    assert sites.steadied([]) == [levelled] and sites.added_to(levelled).sites
    assert sites.added_to(LEAK).sites and not sites.is_due(LEAK)  # it had only paused
    sites.added_to(levelled)
    sites.current.time_s += 3600
    assert not sites.added_to(LEAK).sites and sites.is_due(LEAK)


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("sqlite3Malloc", "sqlite3Malloc"),
        ("operator new(unsigned long, std::align_val_t)", "operator new"),
        ("at::(anonymous namespace)::empty<int>(c10::ArrayRef<long>) const", "at::empty"),
        (
            "std::pair<a<b>, bool> llvm::Map<c<d> >::insert<e>(e&&) [clone .isra.0]",
            "llvm::Map::insert",
        ),
        ("void f::init(_object*)::{lambda(int)#2}::operator()(int) const", "f::init::operator"),
        ("_ZN4mlir7Dialect13addOperationsIJNS_4LLVM6AShrOpEEEEvv", "mlir::Dialect::addOperations"),
    ],
)
def test_a_native_function_is_shown_without_its_types(symbol, name):
    assert plain_name(symbol) == name
