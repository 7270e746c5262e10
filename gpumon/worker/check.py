"""Checking that a candidate computes its reference, and did not merely inherit the right values."""

from collections.abc import Callable
from typing import Any

from gpumon.spec import Case
from gpumon.worker.buffers import (
    NAN_BYTE,
    buffers_in,
    fill,
    fresh_memory_holding,
    poison,
    scramble,
    snapshot,
)
from gpumon.worker.compare import compare


class Wrong(Exception):
    """The output is not the reference's."""


def _first_output(case: Case, call: Callable[[], Any]) -> tuple[Any, Any]:
    """The output, once found right, and the reference's own value."""
    assert case.reference is not None
    reference = case.reference()  # first, since a kernel may work in place
    if reference is None:
        raise TypeError("reference() returned None: it must return the right output")
    expected = snapshot(reference)
    output = call()
    problem = compare(output, expected, case)
    for buffer in buffers_in(expected):  # leave no right answer in freed memory
        poison(buffer)
    if problem:
        raise Wrong(problem)
    return output, reference


def check(case: Case, first_call: Callable[[], Any], set_up_again: Callable[[], Case]) -> None:
    """Make the case's first call, and raise ``Wrong`` unless it computes the reference.

    The right values may be left over from an earlier candidate, in a shared buffer or in memory
    that the allocator handed out again. So spoil them, let go, and see whether they come back.
    """
    output, _reference = _first_output(case, first_call)  # held, or torch.empty() could inherit it
    if next(buffers_in(output), None) is None:
        return
    right = snapshot(output)
    try:
        # Zeros are for a kernel that adds to its output, or writes only a part of it.
        for spoil, byte in ((poison, NAN_BYTE), (lambda buffer: fill(buffer, 0), 0)):
            list(map(spoil, buffers_in(output)))
            del output
            with fresh_memory_holding(byte):
                output = case.run()
            if not (problem := compare(output, right, case)):
                return
        if not _reads_its_output(case, output, right, set_up_again):
            raise Wrong(f"The output is stale: right once, but not after it was cleared. {problem}")
    finally:
        list(map(poison, buffers_in(right)))


def _reads_its_output(
    case: Case, output: Any, right: Any, set_up_again: Callable[[], Case]
) -> bool:
    """Whether spoiling failed only because an output is an input too, or is worked on in place."""
    assert case.reference is not None
    buffers, saved = list(buffers_in(output)), list(buffers_in(right))

    def restore() -> None:
        for buffer, values in zip(buffers, saved, strict=False):
            fill(buffer, values)

    try:
        restore()
        baseline, inputs, in_place = snapshot(case.reference()), 0, []
        for buffer in buffers:
            restore()
            scramble(buffer)
            scrambled = snapshot(buffer)
            if compare(case.reference(), baseline, case):
                inputs += 1
            elif compare(case.run(), right, case):
                if not compare(buffer, scrambled, case):  # run() does not touch it at all
                    return False
                in_place.append(buffer)
        if in_place:  # or only half written: a new set-up starts the one afresh, not the other
            restore()
            list(map(poison, in_place))
            again = set_up_again()
            _first_output(again, again.run)
        return bool(inputs or in_place)
    except Wrong:
        return False
    finally:
        restore()
