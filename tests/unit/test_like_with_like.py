"""``compare --fail-slower`` judges the code, and not how much of its space was searched."""

import json
import random

import pytest
import reference
from msgspec.structs import replace
from small_runs import command, stored, timed, trial

from gpumon.protocol.events import Retimed
from gpumon.protocol.records import Finalist, Outcome

TIMES_MS = [1 + block / 4 for block in range(40)]
SAMPLED = replace(reference.REQUEST, trials=5)


def search(path, blocks, factor=1.0, broken=(), **options):
    trials = [
        trial(n, Outcome("failed", error="no"), config={"block": block})
        if block in broken
        else timed(n, "k", TIMES_MS[block] * factor, config={"block": block})
        for n, block in enumerate(blocks, 1)
    ]
    return stored(path, *trials, **options).path


def gate(a, b, expect):
    return command("compare", a, b, "--fail-slower", 5, expect=expect)


@pytest.mark.parametrize("seed", range(8))
def test_any_two_overlapping_searches_pass_on_the_same_code_and_fail_on_slower(tmp_path, seed):
    chance = random.Random(seed)
    shared = chance.randrange(40)
    in_a, in_b = ({shared, *chance.sample(range(40), chance.choice([1, 5, 38]))} for _ in "ab")
    a = search(tmp_path / "a", in_a, segment_bytes=2000)
    gate(a, search(tmp_path / "same", in_b), 0)
    assert "30.0% slower" in gate(a, search(tmp_path / "slower", in_b, 1.3), 1)


def test_the_comparison_names_the_configs_that_it_held_against_each_other(tmp_path):
    a, b = search(tmp_path / "a", range(40)), search(tmp_path / "b", [30, 20])
    (row,) = json.loads(command("compare", a, b, "--json"))["kernels"]
    assert (row["verdict"], row["a"]["config"], row["a"]["time_ms"]) == ("same", {"block": 20}, 6)
    assert "2 configs in common" in " ".join(command("compare", a, b).split())
    assert json.loads(command("compare", b, a, "--json"))["kernels"][0]["verdict"] == "faster"


def test_a_winner_that_no_longer_works_is_a_slowdown(tmp_path):
    a = search(tmp_path / "a", range(4))
    assert "25.0% slower" in gate(a, search(tmp_path / "b", [0, 1], broken=[0]), 1)
    assert "slower" in gate(a, search(tmp_path / "c", [0, 9], broken=[0]), 1)


def test_with_no_config_in_common_only_whole_searches_are_judged(tmp_path):
    a = search(tmp_path / "a", [0, 1])
    assert "slower" in gate(a, search(tmp_path / "whole", [8, 9]), 1)
    assert "no config in common" in gate(a, search(tmp_path / "b", [8, 9], request=SAMPLED), 2)


@pytest.mark.parametrize(
    ("other", "code", "said"),
    [
        ([], 1, "B lacks hung"),
        ([timed(2, "hung", 1.0, shape={"n": 2})], 1, "B lacks hung"),
        ([trial(2, Outcome("timeout"), "hung", {"n": 1})], 1, "no longer works"),
        ([timed(2, "hung", 1.0, shape={"n": 1}, timing="interpreted")], 2, "no time in B"),
    ],
)
def test_a_kernel_that_b_did_not_time_never_passes(tmp_path, other, code, said):
    a = stored(tmp_path / "a", timed(1, "k", 1.0), timed(2, "hung", 1.0, shape={"n": 1}))
    assert said in gate(a.path, stored(tmp_path / "b", timed(1, "k", 1.0), *other).path, code)


def test_a_damaged_run_never_passes(tmp_path):
    a, b = search(tmp_path / "a", range(4)), search(tmp_path / "b", range(4))
    journal = a / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b'"block":0}', b"\0"))
    assert "A is damaged" in gate(a, b, 1)
    assert "1 damaged line" in command("compare", a, b)


def test_a_final_is_not_held_against_a_first_timing(tmp_path):
    first = [
        timed(n, "k", TIMES_MS[block], config={"block": block}) for n, block in ((1, 4), (2, 5))
    ]
    final = Retimed(3, "k", {}, "p1", [Finalist(1, 2.4, 0.0, 100), Finalist(2, 2.7, 0.0, 100)])
    gate(search(tmp_path / "a", range(8)), stored(tmp_path / "b", *first, final).path, 0)
