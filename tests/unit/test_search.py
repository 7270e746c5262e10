import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumon
from gpumon.search.random import Shuffle
from gpumon.spec import MARKED
from gpumon.worker.loader import Spec
from gpumon.worker.search import Search


def search(*spaces, seed=None, where=None, shapes=None):
    kernels = []
    for number, space in enumerate(spaces):
        function = lambda config, shape, device: None  # noqa: E731
        function.__name__ = f"k{number}"
        gpumon.kernel(space, shapes, where)(function)
        kernels.append(MARKED.pop())
    return Search(Spec("spec.py", kernels, set(), None), seed)


def walk(order, batch=7):
    position, found = 0, []
    while position is not None:
        candidates, position = order.batch(position, batch)
        found += candidates
    return [(each["kernel"], *each["shape"].values(), *each["config"].values()) for each in found]


@given(st.integers(1, 600), st.text(max_size=3))
def test_a_shuffle_is_a_permutation(size, seed):
    order = Shuffle(size, seed)
    assert sorted(order[index] for index in range(size)) == list(range(size))


def test_a_sample_of_a_vast_space_is_spread_over_every_parameter():
    candidates, _ = search(
        {name: range(10) for name in "abcdefghijklmnopqrstuvwxyz"}, seed=1
    ).batch(0, 2000)
    for name in "amz":
        counts = Counter(each["config"][name] for each in candidates)
        assert len(counts) == 10
        assert all(140 < count < 260 for count in counts.values())


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=3),
    st.none() | st.integers(0, 9),
)
def test_every_allowed_candidate_comes_exactly_once(sizes, seed):
    order = search(
        *({"a": range(a), "b": list(range(b))} for a, b in sizes),
        seed=seed,
        shapes=[{"n": 1}, {"n": 3}],
        where=lambda config, shape: config["a"] <= shape["n"],
    )
    expected = [
        (f"k{number}", n, a, b)
        for number, size in enumerate(sizes)
        for n, a, b in itertools.product((1, 3), *map(range, size))
        if a <= n
    ]
    assert (walk(order) if seed is None else sorted(walk(order))) == expected
    assert order.count() == (len(expected), True)


def test_a_vast_filtered_space_is_estimated():
    space = {name: range(1000) for name in "abc"}
    assert search(space).count() == (10**9, True)
    total, exact = search(space, where=lambda config, shape: config["b"] < 250).count()
    assert not exact
    assert total == pytest.approx(250_000_000, rel=0.1)


def test_values_that_json_lacks_are_named_the_same_in_any_process():
    values = [np.int64(3), np.float16, (1, 2), float("inf"), object(), lambda: 1, lambda: 2]
    named = [3, "float16", [1, 2], "inf", "<object object>", "<lambda>", "<lambda> #2"]
    assert [value for _, value in walk(search({"v": values}))] == named
