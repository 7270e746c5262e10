"""A million trials in a few bytes each, sorted and filtered without a loop in Python."""

import bisect
import math
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Rows = NDArray[np.int32]
_WORDS = ("kernel", "shape", "config", "status", "timing", "throttled", "error", "host", "timed_by")
_EXACT = ("time_s", "trial")
_ROUNDED = ("took_s", "time_ms", "spread_ms", "compile_ms", "flops", "bytes", "worker", "shard")
_RESOURCES = ("registers", "spill_bytes", "shared_bytes")
_FOOTPRINT = ("left_bytes", "peak_bytes", "gpu_left_bytes", "gpu_peak_bytes", "gpu_peak_exact")
_NUMBERS = (*_EXACT, *_ROUNDED, *_RESOURCES, *_FOOTPRINT, "contended", "reused")
_VALUE = r"""(?P<value>"(?:[^"\\]|\\.)*"|\[(?:[^\[\]]|\[[^\]]*\])*\]|[^,}]*)"""
_KEPT_NAMES = 16
_MAX_CHARACTERS = 2000
_MAX_PIECES = 64


class _Growing:
    """An array with room to grow. It takes none until it is given a value."""

    def __init__(self, kind: type[np.number[Any]], blank: float) -> None:
        self._room: NDArray[Any] = np.empty(0, kind)
        self._blank, self._count = blank, 0

    @property
    def is_blank(self) -> bool:
        return not len(self._room)

    @property
    def values(self) -> NDArray[Any]:
        if self.is_blank:
            return np.broadcast_to(np.array(self._blank, self._room.dtype), self._count)
        return self._room[: self._count]

    def extend(self, count: int, values: NDArray[Any] | None, expected: int) -> None:
        end = self._count + count
        if end > len(self._room) and not (values is None and self.is_blank):
            room = np.empty(max(expected, end + end // 4), self._room.dtype)
            room[: self._count] = self.values
            self._room = room
        if not self.is_blank:
            self._room[self._count : end] = self._blank if values is None else values
        self._count = end


class Words:
    """A column of text. Each row has the code of an entry, and entry 0 is no text."""

    def __init__(self) -> None:
        self._codes = _Growing(np.int32, 0)
        self._pieces: list[Any] = [pa.array([""])]
        self._starts = [0, 1]
        self._searched: Any = pa.chunked_array(self._pieces)
        self._ranks: NDArray[np.float32] = np.empty(0, np.float32)
        self._values: dict[str, Any] = {}

    @property
    def codes(self) -> NDArray[np.int32]:
        return self._codes.values

    @property
    def is_blank(self) -> bool:
        return self._codes.is_blank

    def extend(self, count: int, column: Any, expected: int) -> None:
        codes = None
        if column is not None and column.null_count < count:
            encoded = column.combine_chunks().dictionary_encode()
            codes = encoded.indices.fill_null(-self._starts[-1]).to_numpy() + self._starts[-1]
            entries = encoded.dictionary
            plain = pc.utf8_slice_codeunits(entries, 0, _MAX_CHARACTERS)
            plain = pc.replace_substring(pc.replace_substring(plain, '":', "="), '"', "")
            self._searched = pa.chunked_array([*self._searched.chunks, pc.utf8_lower(plain)])
            self._pieces.append(entries)
            self._starts.append(self._starts[-1] + len(entries))
            if len(self._pieces) > _MAX_PIECES and self._starts[-1] < 100_000:  # a live run's drips
                self._pieces, self._starts = [pa.concat_arrays(self._pieces)], [0, self._starts[-1]]
                self._searched = pa.chunked_array([self._searched.combine_chunks()])
        self._codes.extend(count, codes, expected)

    def entry(self, code: int) -> str:
        piece = bisect.bisect(self._starts, code) - 1
        return str(self._pieces[piece][code - self._starts[piece]].as_py())

    def entries(self, codes: NDArray[np.int32]) -> list[str]:
        return list(pa.chunked_array(self._pieces).take(codes).to_pylist())

    def codes_of(self, text: str) -> NDArray[np.intp]:
        return np.flatnonzero(pc.equal(pa.chunked_array(self._pieces), text).to_numpy())

    def __getitem__(self, row: int) -> str:
        return self.entry(int(self.codes[row]))

    def having(self, word: str) -> NDArray[np.bool_] | None:
        """For each row, or None if none has it. JSON is searched as ``name=value``."""
        found = pc.match_substring(self._searched, word).to_numpy()
        return found[self.codes] if found.any() else None

    def being(self, text: str) -> NDArray[np.bool_]:
        """For each row, whether it has just this text, which is in lower case."""
        return np.asarray(pc.equal(self._searched, text).to_numpy()[self.codes])

    def values_of(self, name: str, any_case: bool) -> tuple[Any, NDArray[np.int32]] | None:
        """The values that a key of the JSON takes, in lower case, and each row's place or -1."""
        key = f'[{{,]"(?{"i" * any_case}:{re.escape(name)})":'
        values = self._values.pop(key, pa.array([], pa.string()).dictionary_encode())
        if len(values) < self._starts[-1]:
            new = pa.chunked_array(self._pieces)[len(values) :]
            found = pc.struct_field(pc.extract_regex(new, key + _VALUE), "value")
            plain = pc.replace_substring(pc.utf8_lower(found), '"', "").combine_chunks()
            values = pa.concat_arrays([values.dictionary_decode(), plain]).dictionary_encode()
        self._values = dict([*self._values.items(), (key, values)][-_KEPT_NAMES:])
        if not len(values.dictionary):
            return None
        return values.dictionary, values.indices.fill_null(-1).to_numpy()[self.codes]

    def ranks(self) -> NDArray[np.float32]:
        """Each row's place in alphabetical order. Rows with the same text have the same."""
        if len(self._ranks) != self._starts[-1]:
            ranked = pc.rank(pa.chunked_array(self._pieces), tiebreaker="dense")
            self._ranks = ranked.to_numpy().astype(np.float32)
            self._ranks[0] = np.nan
        return self._ranks[self.codes]


class TrialStore:
    def __init__(self, expected: int = 0) -> None:
        self.count = 0
        self._expected = expected
        self.words = {name: Words() for name in _WORDS}
        self._numbers = {
            name: _Growing(np.float64 if name in _EXACT else np.float32, np.nan)
            for name in _NUMBERS
        }

    @property
    def last_number(self) -> int:
        return int(self["trial"][-1]) if self.count else 0

    def extend(self, table: Any) -> None:
        """With a table of ``trial_table.SCHEMA``."""
        columns = dict(zip(table.column_names, table.columns, strict=True))
        columns["took_s"] = pc.subtract(columns["time_s"], columns["began_s"])
        for name, words in self.words.items():
            words.extend(len(table), columns.get(name), self._expected)
        for name, numbers in self._numbers.items():
            column = columns.get(name)
            is_known = column is not None and column.null_count < len(table)
            values = pc.cast(column, pa.float64(), safe=False).to_numpy() if is_known else None
            with np.errstate(over="ignore"):
                numbers.extend(len(table), values, self._expected)
        self.count += len(table)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._numbers[name].values

    def has(self, name: str) -> bool:
        return not (self.words.get(name) or self._numbers[name]).is_blank

    def number(self, name: str, row: int) -> float | None:
        value = float(self[name][row])
        return None if math.isnan(value) else value

    def row_of(self, trial: int) -> int | None:
        row = int(np.searchsorted(self["trial"], trial))
        return row if row < self.count and self["trial"][row] == trial else None

    def per_ms(self, name: str, scale: float) -> NDArray[Any]:
        """A figure over each trial's time, which means something only if that was measured."""
        values = np.where(self.words["timing"].being("measured"), self[name], np.nan)
        return np.asarray(scale * values / self["time_ms"])


def in_order(rows: Rows, keys: NDArray[Any], descending: bool) -> Rows:
    """Unknown keys come last, in either direction, and equal ones keep the trials' order.

    A key and its row are made one integer, since sorting is several times quicker than argsort.
    """
    keys = keys[rows].astype(np.float32, copy=False)
    bits = ((-keys if descending else keys) + np.float32(0)).view(np.int32)  # -0 becomes 0
    ordered = np.where(np.isnan(keys), np.int32(2**31 - 1), bits ^ ((bits >> 31) & 0x7FFFFFFF))
    both = ordered.astype(np.int64)
    both <<= 32
    both |= rows
    both.sort()
    return both.astype(np.int32)
