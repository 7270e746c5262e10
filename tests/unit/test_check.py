import array
import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from gpumon import Case
from gpumon.worker.check import Wrong, check
from gpumon.worker.peers import cross_check
from gpumon.worker.written import written_output

torch = pytest.importorskip("torch")
torch.manual_seed(0)


def problem(run, reference, **tolerances):
    return problem_of(lambda: Case(run, reference, **tolerances))


def problem_of(set_up):
    try:
        case = set_up()
        check(case, case.run, set_up)
    except Wrong as wrong:
        return str(wrong)
    return None


@pytest.fixture(params=[torch.tensor, np.array, list], ids=["tensor", "array", "list"])
def make(request):
    return request.param


def test_right_values_pass_and_wrong_ones_do_not(make):
    assert problem(lambda: make([1.0, 2.0]), lambda: make([1.0, 2.0 + 1e-9])) is None
    assert "2.1" in problem(lambda: make([1.0, 2.1]), lambda: make([1.0, 2.0]))
    assert problem(lambda: make([1.0, 2.1]), lambda: make([1.0, 2.0]), rtol=0.1) is None
    assert problem(lambda: make([1.0, 2.1]), lambda: make([1.0, 2.0]), atol=0.2) is None
    assert problem(lambda: make([10**12]), lambda: make([10**12 + 1]))


def test_nan_is_wrong_even_where_the_reference_has_it(make):
    assert problem(lambda: make([math.nan]), lambda: make([1.0]), atol=1e9)
    assert problem(lambda: make([math.nan]), lambda: make([math.nan]))


def test_infinity_matches_only_itself(make):
    assert problem(lambda: make([-math.inf, 1.0]), lambda: make([-math.inf, 1.0])) is None
    assert problem(lambda: make([5.0, 1.0]), lambda: make([math.inf, 1.0]))
    assert problem(lambda: make([math.inf, 9.0]), lambda: make([math.inf, 1.0]))


def test_shapes_are_not_broadcast(make):
    assert problem(lambda: make([1.0]), lambda: make([1.0, 1.0]))


def test_each_part_of_a_tuple_or_dict_is_checked():
    right = lambda: (torch.ones(2), {"total": np.ones(2), "n": 3})  # noqa: E731
    assert problem(right, right) is None
    wrong = lambda: (torch.ones(2), {"total": np.zeros(2), "n": 3})  # noqa: E731
    assert "output[1]['total']" in problem(wrong, right)
    assert "must return its result" in problem(lambda: None, right)
    assert problem(lambda: torch.ones(2), lambda: np.ones(2)) is None
    assert problem(lambda: "text", lambda: np.ones(2))


def test_the_default_tolerance_follows_the_size_of_the_values():
    a, b = torch.randn(64, 2048), torch.randn(2048, 64)
    assert problem(lambda: a[:, :999] @ b[:999] + a[:, 999:] @ b[999:], lambda: a @ b) is None
    assert problem(lambda: (a @ b).half(), lambda: a @ b) is None
    assert problem(lambda: a[:, 1:] @ b[1:], lambda: a @ b)
    tiny = torch.randn(4, 50_000).softmax(1).half()
    assert problem(lambda: torch.zeros_like(tiny), lambda: tiny.clone())
    masked = torch.tensor([-1e30, 1.0, 2.0, 3.0])
    assert problem(lambda: masked * torch.tensor([1, 1, 1, 2]), lambda: masked.clone())


def test_a_buffer_left_right_by_an_earlier_candidate_does_not_pass(make):
    shared = make([1.0, 2.0])
    assert "stale" in problem(lambda: shared, lambda: make([1.0, 2.0]))
    assert list(shared) == [1.0, 2.0]


def test_a_half_written_buffer_does_not_pass():
    shared = torch.arange(1, 5)

    def run():
        shared[:2] = torch.arange(1, 3)
        return shared

    assert "stale" in problem(run, lambda: torch.arange(1, 5))


def test_memory_that_the_allocator_hands_out_again_does_not_pass():
    def reference():
        return np.arange(1.0, 33.0)

    for _ in range(20):
        reference()  # freed at once, and NumPy keeps small blocks for reuse
        assert problem(lambda: np.empty(32), reference)


def test_kernels_that_reuse_accumulate_or_work_in_place_pass():
    x, out = torch.tensor([1.0, -2.0]), torch.zeros(2)
    assert problem(lambda: out.add_(x), lambda: x.clone()) is None
    assert problem(lambda: torch.mul(x, 2, out=out), lambda: x * 2) is None
    assert problem(lambda: x.view(2, 1), lambda: x.reshape(2, 1)) is None
    assert x.tolist() == [1.0, -2.0]
    assert problem(lambda: x.mul_(3), lambda: x * 3) is None
    assert x.tolist() == [3.0, -6.0]
    assert problem(lambda: x.expand(3, 2), lambda: x.repeat(3, 1)) is None
    assert problem(lambda: x.sum(), lambda: -3.0) is None
    assert problem(lambda: np.float32(2), lambda: 2.0) is None
    assert problem(lambda: torch.empty(0), lambda: torch.empty(0)) is None


@pytest.mark.parametrize(
    ("in_place", "pure"),
    [
        (torch.relu_, torch.relu),
        (lambda w: w.mul_(3), lambda a: a * 3),
        (lambda w: w.add_(2), lambda a: a + 2),
        (lambda w: w.copy_(w.sort().values), lambda a: a.sort().values),
    ],
)
def test_work_in_place_on_a_copy_of_the_input_passes(in_place, pure):
    def set_up():
        a = torch.randn(50)
        w = a.clone()
        return Case(lambda: in_place(w), lambda: pure(a))

    assert problem_of(set_up) is None


def test_an_input_that_is_passed_through_excuses_only_itself():
    x, stale = torch.arange(1.0, 9.0), torch.arange(1.0, 9.0) * 2
    assert problem(lambda: (x * 2, x), lambda: (x * 2, x)) is None
    assert "stale" in problem(lambda: (stale, x), lambda: (x * 2, x))
    assert x.tolist() == list(range(1, 9))


def test_an_output_that_autograd_has_saved_is_still_usable_afterwards():
    x = torch.ones(4, requires_grad=True)
    y = x.exp()
    parts, _ = written_output(Case(lambda: y), lambda: y)
    y.sum().backward()
    assert torch.equal(x.grad, parts["output"])


def test_a_stale_bytearray_does_not_pass():
    shared = bytearray(b"abc")
    assert "stale" in problem(lambda: shared, lambda: bytearray(b"abc"))


def test_a_reference_that_returns_nothing_checks_nothing_and_says_so():
    with pytest.raises(TypeError, match="must return the right output"):
        problem(lambda: None, lambda: None)


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min, -math.inf])
def test_a_mask_over_most_of_the_output_does_not_excuse_the_rest(mask):
    x = torch.randn(300, 128)
    x[:, 5:] = mask
    assert problem(lambda: x + 1e-6, lambda: x.clone()) is None
    assert problem(lambda: torch.where(x > -100, x + 0.1, x), lambda: x.clone())


def test_a_float32_sum_as_a_python_float_gets_float32_s_tolerance():
    assert problem(lambda: -75.53317, lambda: -75.53325) is None


def test_one_wrong_value_at_the_end_of_a_large_output_is_found():
    right = torch.ones(5_000_000, dtype=torch.half)
    wrong = right.clone()
    wrong[-1] = 2
    assert problem(lambda: wrong, lambda: right).startswith("1 of 5,000,000 values")


@dataclass
class Result:
    values: object


def difference_from_peers(suspect, peer):
    found = cross_check(lambda: Case(peer), lambda: Case(suspect), lambda: Case(peer))
    return found.get("difference")


@pytest.mark.parametrize(
    "wrap",
    [
        Result,
        lambda x: SimpleNamespace(values=x),
        lambda x: array.array("d", x),
        memoryview,
        lambda x: np.rec.fromarrays([x, x]),
        lambda x: pytest.importorskip("pandas").Series(x),
        lambda x: pytest.importorskip("tinygrad").Tensor(x, device="PYTHON"),
    ],
    ids=["dataclass", "namespace", "array", "memoryview", "structured", "pandas", "tinygrad"],
)
def test_records_and_typed_arrays_are_checked_by_their_values(wrap):
    def giving(last):
        return lambda: wrap(np.array([1.0, last]))

    for judge in (problem, difference_from_peers):
        assert judge(giving(2 + 1e-9), giving(2.0)) is None
        assert "2.5" in judge(giving(2.5), giving(2.0))


def test_a_stale_field_of_a_record_does_not_pass():
    shared = Result(np.ones(4))
    assert "stale" in problem(lambda: shared, lambda: Result(np.ones(4)))


def test_an_empty_output_or_a_smaller_set_disagrees_with_its_peers(make):
    assert "no values" in difference_from_peers(lambda: make([]), lambda: make([1.0, 2.0]))
    assert "only a part" in difference_from_peers(lambda: {1, 2}, lambda: {1, 2, 3})
