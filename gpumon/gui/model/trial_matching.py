"""The rows of a store that fit a filter. Each distinct text is looked at once."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpumon.errors import InputError
from gpumon.gui.model.trial_store import Rows, TrialStore
from gpumon.views.trial_filter import NUMBER, TEXTS, Figure, Term

_Mask = NDArray[np.bool_]
_SEARCHED = ("kernel", "shape", "config", "status", "throttled", "error", "host")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def matching(store: TrialStore, terms: Sequence[Term], stretch: tuple[float, float] | None) -> Rows:
    """Those that fit every term, and that ran at any time in a stretch."""
    chosen = np.ones(store.count, bool)
    if stretch:
        ended_s = store["time_s"]
        chosen &= (ended_s >= stretch[0]) & (ended_s - store["took_s"] <= stretch[1])
    for term in terms if store.count else ():
        chosen &= _compared(store, term) if term.sign else _mentioning(store, term.value)
    return np.flatnonzero(chosen).astype(np.int32)


def _mentioning(store: TrialStore, word: str) -> _Mask:
    has_it = (store.words["throttled"].codes > 0) & (word in "throttled")
    for flag in ("contended", "reused"):
        if word in flag and store.has(flag):
            has_it |= store[flag] > 0
    for name in _SEARCHED:
        wanted = word.replace(" ", "_") if name == "status" else word
        if (hits := store.words[name].having(wanted)) is not None:
            has_it |= hits
    return has_it


def _compared(store: TrialStore, term: Term) -> _Mask:
    """A parameter comes before a column of its name, unless none of its values fits."""
    hits = None
    for any_case in (False, True):
        found = [store.words[each].values_of(term.name, any_case) for each in ("config", "shape")]
        if known := [each for each in found if each]:
            with contextlib.suppress(*[InputError] * bool(term.figure)):
                hits = np.logical_or.reduce([_fitting(texts, term)[rows] for texts, rows in known])
            break
    if hits is not None and (hits.any() or not (term.figure or term.column in TEXTS)):
        return np.asarray(hits)
    if term.figure:
        return _of_figure(store, term.figure, term)
    if term.column not in TEXTS:
        raise term.unknown()
    if term.sign in _ORDERS:
        raise InputError(f"{term}: {term.name} is text, so it takes only = and !=.")
    words = store.words[term.column]
    wanted = term.value.replace(" ", "_") if term.column == "status" else term.value
    is_same = words.being(wanted)
    return is_same if term.sign == "=" else ~is_same


def _fitting(texts: Any, term: Term) -> _Mask:
    """For each value of a parameter, and then False, for the rows that lack the parameter."""
    is_number = pc.match_substring_regex(texts, f"^{NUMBER}$")
    numbers = pc.if_else(is_number, texts, "nan").cast(pa.float64()).to_numpy()
    if term.sign in _ORDERS:
        return np.append(_ORDERS[term.sign](numbers, term.number()[0]), False)
    wanted = pa.array([term.value, term.value.replace(", ", ",").replace("none", "null")])
    is_same = pc.is_in(texts, wanted).to_numpy(zero_copy_only=False)
    with contextlib.suppress(InputError):
        is_same |= (numbers == term.number()[0]) & (np.abs(numbers) < 2**53)
    return np.append(is_same == (term.sign == "="), False)


def _of_figure(store: TrialStore, figure: Figure, term: Term) -> _Mask:
    number, margin = term.number(figure.units)
    with np.errstate(all="ignore"):
        values = store.per_ms(figure.field, figure.per_ms) if figure.per_ms else store[figure.field]
        if term.sign in _ORDERS:
            return np.asarray(_ORDERS[term.sign](values, values.dtype.type(number)))
        distances = np.abs(values - number)
    return np.asarray(distances <= margin if term.sign == "=" else distances > margin)
