"""The search that learns, on made-up spaces, with no process."""

import itertools
import math
import random
from collections import Counter, deque
from types import SimpleNamespace

import msgspec
import pytest

from gpumon.backend.sweep.strategies import LongSweepNote
from gpumon.errors import InputError
from gpumon.launch.starting import check_search
from gpumon.protocol.events import Planned
from gpumon.protocol.records import Candidate, Request
from gpumon.search.model import Model
from gpumon.search.random import Shuffle
from gpumon.search.strategy import List, Listed, Told
from gpumon.spec import Kernel
from gpumon.state.header import Header
from gpumon.state.parts import Part
from gpumon.state.progress import WorkClock
from gpumon.views.search import partial_search
from gpumon.views.wording import count_done
from gpumon.worker.search import Search

TILES = {"m": [16, 32, 64, 128, 256], "n": [16, 32, 64, 128, 256], "warps": [1, 2, 4, 8]}
TILES |= {"stages": [1, 2, 3, 4], "order": ["rows", "columns", None]}


def tile_ms(config, shape=None):
    if config["m"] * config["n"] * config["stages"] > 40_000:
        return None
    misfit = abs(math.log2(config["m"] / 128)) + abs(math.log2(config["n"] / 64))
    misfit += abs(math.log2(config["warps"] / 4)) + abs(config["stages"] - 3)
    return (
        (1 + misfit / 5) * (1 if config["order"] == "columns" else 1.4) * (shape or {}).get("k", 1)
    )


def search(space, time_of, trials=None, *, seed=0, shapes=({},), where=None, **more):
    """The results in order, and the model. Several ``workers`` each hold a candidate."""
    kernels = [Kernel("k", print, space, list(shapes), where), *more.get("kernels", ())]
    lister = Search(SimpleNamespace(path="spec.py", kernels=kernels), seed)
    model, held, results = Model(seed, trials, stops_itself=not trials), deque(), []
    for each in more.get("earlier", ()):
        model.tell(each)
    while not model.end or held:
        asked = model.ask() if len(held) < more.get("workers", 1) else None
        if isinstance(asked, List):
            near = asked.near and lister.near(msgspec.to_builtins(asked.near), asked.count)
            found, position = (
                (near, None)
                if asked.near
                else lister.batch(asked.position, asked.count, asked.skip)
            )
            model.offer(Listed(msgspec.convert(found, list[Candidate]), position, lister.end))
        elif asked:
            held.append(asked)
        elif not model.end or held:
            done = held.popleft()
            output = more.get("output_of", lambda _: None)(done.config)
            results.append(Told(done, time_of(done.config, done.shape), output))
            model.tell(results[-1])
    return results, model


def best_ms(results):
    return min(each.time_ms or math.inf for each in results)


def as_lessons(results):
    return [msgspec.structs.replace(each, source="another GPU") for each in results]


@pytest.mark.parametrize("workers", [1, 4])
def test_it_finds_the_best_of_1200_and_stops_within_a_fifth_of_them(workers):
    results, model = search(TILES, tile_ms, workers=workers)
    assert (model.end, best_ms(results)) == ("converged", 1)
    assert len({each.candidate.id for each in results}) == len(results) <= 240


def test_it_finds_a_narrow_peak_that_is_far_from_any_power_of_two():
    space = {"a": range(1, 300), "b": range(1, 100, 3)}
    results, _ = search(space, lambda c, _: 1 + ((c["a"] - 200) ** 2 + (c["b"] - 79) ** 2) / 3000)
    assert best_ms(results) < 1.02


def test_it_learns_to_avoid_what_fails():
    results, _ = search(TILES, lambda c, s: tile_ms(c) if c["warps"] == 4 else None, 60)
    assert sum(each.time_ms is None for each in results) < 32  # at random, 49 would


def test_a_list_with_odd_values_and_twins_is_tried_whole_and_each_config_once():
    values = [None, "a", 2, 2.5, (1, 2), {"x": 1}, print, 10**400, -1, math.inf]
    configs = [{"v": each} for each in values] + [{"w": 1}, {"w": 1}, {}]
    results, model = search(configs, lambda c, s: None if "v" in c else 1.0, 99)
    assert (len(results), model.end) == (12, "exhausted")


def test_a_space_of_one_config_or_none_ends():
    assert len(search({"a": [1]}, lambda c, s: 1.0)[0]) == 1
    results, model = search(TILES, tile_ms, where=lambda c, s: False)
    assert not results and not model.has_found_any


def test_a_kernel_that_where_seldom_allows_is_not_crowded_out_by_a_huge_one():
    rare = Kernel("rare", print, {"a": range(60_000)}, [{}], lambda c, _: c["a"] in (7, 50_001))
    small = Kernel("small", print, {"a": [1, 2]}, [{}], None)
    results, model = search({"a": range(10**9)}, lambda c, s: 1.0, kernels=[rare, small])
    tried = Counter(each.candidate.kernel for each in results)
    assert (tried["rare"], tried["small"], model.end) == (2, 2, "converged")


def test_a_space_is_exhausted_only_when_what_was_skipped_has_been_tried_too(monkeypatch):
    monkeypatch.setattr("gpumon.search.model._MAX_LISTED", 8)
    monkeypatch.setattr("gpumon.search.model.BATCH", 8)
    monkeypatch.setattr(Search, "near", lambda *_: [])
    results, model = search({"a": range(30)}, lambda c, s: 1.0, 99, shapes=[{"n": 1}, {"n": 2}])
    assert (len({each.candidate.id for each in results}), model.end) == (60, "exhausted")


def test_a_slow_listing_is_not_taken_for_a_small_space(monkeypatch):
    batch = Search.batch
    monkeypatch.setattr(Search, "batch", lambda self, at, _, skip: batch(self, at, 1, skip))
    monkeypatch.setattr(Search, "near", lambda *_: [])
    results, model = search({"a": range(10**9)}, lambda c, s: 1.0)
    assert model.end == "converged" and len(results) > 75


def test_a_space_in_whose_sample_where_allows_nothing_is_not_said_to_be_empty(monkeypatch):
    monkeypatch.setattr("gpumon.worker.search._SLICE_S", 0.01)
    kernel = Kernel("k", print, {"a": range(10**12)}, [{}], lambda c, _: c["a"] == 5)
    total, is_exact = Search(SimpleNamespace(path="spec.py", kernels=[kernel]), 0).count()
    assert total and not is_exact


def test_a_resume_goes_on_to_the_limit_and_repeats_nothing():
    before, _ = search(TILES, tile_ms, 12)
    after, _ = search(TILES, tile_ms, 20, earlier=before)
    assert len({each.candidate.id for each in before + after}) == 20 == len(before + after)


def test_a_warm_start_begins_at_its_winner_and_a_misleading_one_is_overcome():
    earlier = as_lessons(search(TILES, tile_ms, 50)[0])
    assert best_ms(search(TILES, tile_ms, 1, earlier=earlier, seed=1)[0]) == 1
    backwards = as_lessons(search(TILES, lambda c, s: 1 / (tile_ms(c) or 1), 50)[0])
    assert best_ms(search(TILES, tile_ms, 50, earlier=backwards)[0]) == 1


def test_a_warm_start_whose_winner_is_not_in_the_space_begins_next_to_it():
    earlier = [Told(Candidate(0, "k", {}, {"x": 29, "y": 8}), 1.0, source="another space")]
    space = {"x": range(1, 81, 3), "y": range(1, 41), "z": ["a", "b"]}
    [first], _ = search(space, lambda c, s: 1.0, 1, earlier=earlier)
    assert (first.candidate.config["x"], first.candidate.config["y"]) == (28, 8)


def test_a_search_in_which_nothing_worked_speaks_of_no_gain():
    assert partial_search(500, 2500, True, "converged", any_worked=False) == (
        "Tried 500 of 2,500 candidates (20%), so one that works may be among the rest. "
        "The search gave up."
    )


def test_a_jobs_trials_are_in_the_total_of_a_sweep_that_is_merged_with_it():
    request = Request("s", "p", "/")
    sweep = Planned(0, "s", "", "cpu", "", "measured", [], 48, True, {})
    job = Planned(0, "j", "", "job", "", "measured", [], 0, False, {})
    headers = [Header(request, plan=sweep, done=48), Header(request, plan=job, done=3)]
    merged = Header(request)
    merged.merge_headers(headers, [Part("source", n, "", "finished") for n in range(2)])
    assert count_done(merged) == "51 / 51"


def test_shapes_take_turns_and_teach_each_other():
    shapes = [{"k": each} for each in (1, 2, 4, 8, 16, 32)]
    results, _ = search(TILES, tile_ms, 6 * 14, shapes=shapes)
    of_shapes = [[each for each in results if each.candidate.shape == s] for s in shapes]
    assert set(map(len, of_shapes)) == {14}
    together = sum(best_ms(each) / each[0].candidate.shape["k"] for each in of_shapes)
    assert together < sum(best_ms(search(TILES, tile_ms, 14, seed=n)[0]) for n in range(6))


def test_fast_configs_that_a_fair_sample_outvotes_do_not_become_the_majority():
    def is_wrong(config):
        return config["warps"] == 1

    results, _ = search(
        TILES,
        lambda config, _: 0.1 if is_wrong(config) else tile_ms(config),
        50,
        output_of=lambda config: int(is_wrong(config)),
    )
    assert sum(is_wrong(each.candidate.config) for each in results) < 15


def test_a_worker_lists_what_is_near_a_config_that_has_values_of_another_space():
    space = {"a": range(10**9), "b": [1, 2, 3], "c": ["x", "y"]}
    grid = Kernel("k", print, space, [{}, {"n": 2}], lambda config, _: config["b"] != 3)
    listed = [{"a": a, "b": b} for a, b in itertools.product(range(30), repeat=2)]
    kernels = [grid, Kernel("l", print, listed, [{}], None)]
    lister = Search(SimpleNamespace(path="spec.py", kernels=kernels), 5)
    near = lister.near({"id": 4, "config": {"a": 777, "b": 2, "c": "gone", "d": 1}}, 256)
    assert all(each["shape"] == {"n": 2} and each["config"]["b"] != 3 for each in near)
    assert all(lister.point(each["id"]).config == each["config"] for each in near)
    assert {776, 777, 778} <= {each["config"]["a"] for each in near}
    near = lister.near({"id": 2, "config": {"a": 7, "b": 9}}, 59)
    assert all(each["config"]["a"] == 7 or each["config"]["b"] == 9 for each in near)


@pytest.mark.parametrize("size", [1, 2, 97, 10**12])
def test_a_shuffle_can_be_undone(size):
    shuffle = Shuffle(size, "seed")
    assert all(
        shuffle.place_of(shuffle[n]) == n for n in random.Random(0).choices(range(size), k=50)
    )


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"search": "model", "parts": 2}, "cannot be split into shards"),
        ({"warm_start": ("a",), "parts": 2}, "cannot be split into shards"),
        ({"search": "model", "target": "cuda:90"}, "times nothing"),
        ({"search": "random", "warm_start": ("a",)}, "has none"),
        ({"search": "grid", "seed": 1}, "no --seed"),
        ({"warm_start": ("/no/such/run",)}, "/no/such/run"),
    ],
)
def test_a_search_that_cannot_work_is_refused_with_the_reason(fields, reason):
    with pytest.raises(InputError, match=reason):
        check_search(Request("spec.py", "python", "/", **fields))


@pytest.mark.parametrize(
    ("fields", "total", "said"),
    [({}, 5000, 1), ({}, 500, 0), ({"budget_s": 60}, 5000, 0), ({"search": "model"}, 5000, 0)],
)
def test_a_grid_of_hours_says_so_once_near_its_start(fields, total, said):
    notes, done = [], 0
    recorder = SimpleNamespace(
        now=lambda: 600 + 2 * done, notice=lambda _, text: notes.append(text)
    )
    request, current = Request("s", "p", "/", **fields), SimpleNamespace(clock=WorkClock(0, 0))
    note = LongSweepNote(SimpleNamespace(request=request, recorder=recorder, current=current))
    for done in range(20):
        note.check(done, total)
    assert len(notes) == said
    assert all("2 h 50 min" in each and "--search model" in each for each in notes)
