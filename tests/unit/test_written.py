"""With no reference, what an earlier candidate left in an output is not taken for this one's."""

import numpy as np
import pytest

from gpumon import Case
from gpumon.worker.peers import cross_check
from gpumon.worker.sketch import sketch_of
from gpumon.worker.written import written_output

torch = pytest.importorskip("torch")
SIZE = 4000
TYPES = ["int64", "int32", "uint8", "bool", "float32"]


def is_outvoted(suspect, peer):
    """As in a sweep: by its sketch, straight after a right config, and then compared whole."""
    sketches = []
    for run in (peer, suspect):
        peer()
        sketches.append(sketch_of(*written_output(Case(run), run)))
    found = cross_check(lambda: Case(peer), lambda: Case(suspect), lambda: Case(peer))
    assert found["is_comparable"]
    return not sketches[0].matches(sketches[1]) and "difference" in found


def values_of(library, dtype):
    return library.asarray((np.arange(SIZE) % 7).astype(dtype))


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "fresh"])
@pytest.mark.parametrize("is_alone", [True, False], ids=["alone", "beside floats"])
def test_values_that_a_config_leaves_unwritten_are_seen(library, dtype, is_shared, is_alone):
    right, floats = values_of(library, dtype), values_of(library, "float32")
    buffers = [library.empty_like(right), library.empty_like(floats)]

    def writing(count):
        def run():
            out, other = buffers if is_shared else map(library.empty_like, buffers)
            out[:count], other[:] = right[:count], floats
            return out if is_alone else (other, out)

        return run

    counts = [SIZE, SIZE - 80, 0]
    assert [is_outvoted(writing(n), writing(SIZE)) for n in counts] == [False, True, True]


def test_a_large_output_does_not_inherit_the_values_of_the_config_that_it_is_compared_with(
    monkeypatch,
):
    monkeypatch.setattr("gpumon.worker.written._MAX_COPIED_BYTES", 1)
    right, block = torch.rand(SIZE), torch.empty(SIZE)  # as a caching allocator hands it out

    def writing(count):
        return lambda: Case(lambda: (block[:count].copy_(right[:count]), block)[1])

    assert "difference" in cross_check(writing(SIZE), writing(SIZE - 80), writing(SIZE))


def test_indices_that_are_passed_through_stay_in_range_and_are_put_back():
    x, indices = torch.rand(50), torch.randperm(50)
    before = indices.clone()
    assert not is_outvoted(lambda: (x[indices], indices), lambda: (x[indices], indices))
    assert torch.equal(indices, before)


def test_an_output_that_is_a_divisor_too_is_no_failure():
    x, divisors = torch.arange(100, 150), torch.arange(1, 51)
    run = lambda: (x // divisors, divisors)  # noqa: E731
    parts, _ = written_output(Case(run), run)
    assert torch.equal(parts["output[0]"], x // torch.arange(1, 51))


@pytest.mark.parametrize(
    "work", [lambda x: x.copy_(x.sort().values), lambda x: x.clamp_(min=1)], ids=["sort", "clamp"]
)
def test_whole_numbers_that_are_worked_on_in_place_keep_their_values(work):
    x = torch.randperm(50)
    right = work(x.clone())
    parts, _ = written_output(Case(lambda: work(x)), lambda: work(x))
    assert torch.equal(parts["output"], right) and torch.equal(work(x), right)


@pytest.mark.parametrize("dtype", ["uint32", "complex64", "float8_e4m3fn", "bfloat16"])
def test_a_rare_type_keeps_its_values(dtype):
    out, right = (torch.arange(1, 9).to(getattr(torch, dtype)) for _ in range(2))
    parts, _ = written_output(Case(lambda: out.copy_(right)), lambda: out.copy_(right))
    assert parts["output"].tolist() == list(range(1, 9))
