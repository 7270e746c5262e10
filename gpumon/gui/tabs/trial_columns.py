"""The table of trials. A row is an index into the store, and a cell is made only to be painted."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpumon.gui.kit.table import Table
from gpumon.gui.tabs.parameters import values_in
from gpumon.state.run import RunState
from gpumon.units import format_clock, format_ms, format_rate, format_size, format_values
from gpumon.views import winners, wording
from gpumon.views.columns import Column, figure

if TYPE_CHECKING:
    from gpumon.gui.model.trial_store import TrialStore

_Keys = Callable[["TrialStore"], NDArray[Any]]


def _values(text: str) -> str:
    return format_values(values_in(text))


def _method_keys(store: "TrialStore") -> NDArray[Any]:
    """The usual methods are unknown keys, so that a run with no other has no such column."""
    words = store.words["timed_by"]
    notable = np.concatenate([words.codes_of(method) for method in wording.TIMED_BY_LABELS])
    return np.where(np.isin(words.codes, notable), words.ranks(), np.nan)


class TrialTable(Table[int]):
    def __init__(self, state: RunState) -> None:
        self._state, self._shapes = state, winners.BriefShapes()
        self.store: TrialStore | None = None
        self._keys: list[_Keys] = []
        self._needs: list[str] = []
        whole = "{:.0f}".format
        gpu_peak = Column("GPU peak", self._gpu_peak, lambda row: None, optional=True)
        columns = [
            self._figure("Trial", "trial", "{:,.0f}".format, optional=False),
            self._figure("At", "time_s", format_clock, optional=False),
            self._text("Kernel", "kernel"),
            self._text("Status", "status", wording.status_label),
            self._add(Column("Time", self._time, lambda row: None), "time_ms"),
            self._ratio("±", "spread_ms", 0.5, "{:.1%}".format),
            self._add(Column("Timed by", self._timed_by, optional=True), "timed_by", _method_keys),
            replace(self._text("Shape", "shape", _values, optional=True), brief=self._shape),
            self._text("Config", "config", _values),
            self._ratio("TFLOPS", "flops", 1e-9, format_rate),
            self._ratio("GB/s", "bytes", 1e-6, format_rate),
            self._figure("Compile", "compile_ms", format_ms),
            self._figure("Registers", "registers", whole),
            self._figure("Spills", "spill_bytes", format_size),
            self._figure("Shared", "shared_bytes", format_size),
            self._figure("Left", "left_bytes", format_size),
            self._figure("Peak", "peak_bytes", format_size),
            self._figure("GPU left", "gpu_left_bytes", format_size),
            self._add(gpu_peak, "gpu_peak_bytes"),
            self._figure("Shard", "shard", whole),
            self._text("Host", "host", optional=True),
            self._figure("Worker", "worker", whole),
            self._text("Error", "error", lambda error: error.partition("\n")[0]),
        ]
        super().__init__("Trials", columns, "No trials.")

    @property
    def _store(self) -> "TrialStore":
        assert self.store
        return self.store

    def sorted_rows(self, rows: Sequence[int], column: int, descending: bool) -> Sequence[int]:
        from gpumon.gui.model.trial_store import in_order

        if not len(rows):
            return rows
        with np.errstate(all="ignore"):
            keys = self._keys[column](self._store)
        ordered: Any = in_order(np.asarray(rows), keys, descending)
        return ordered  # type: ignore[no-any-return]

    def position_of(self, row: int) -> int | None:
        return next(map(int, np.flatnonzero(np.asarray(self.rows) == row)), None)

    def example_in(self, column: int, rows: Sequence[int]) -> str | None:
        if not len(rows) or not self._store.has(self._needs[column]):
            return None
        if self._needs[column] == "shape":
            return None if self._store.words["shape"].having("=") is None else ""
        with np.errstate(all="ignore"):
            known = np.flatnonzero(~np.isnan(self._keys[column](self._store)))
        return self.columns[column].text(int(known[0])) if len(known) else None

    def _add(self, column: Column[int], needs: str, keys: _Keys | None = None) -> Column[int]:
        self._keys.append(keys or (lambda store: store[needs]))
        self._needs.append(needs)
        return column

    def _figure(
        self, header: str, name: str, show: Callable[[float], str], optional: bool = True
    ) -> Column[int]:
        def number(row: int) -> float | None:
            return self._store.number(name, row)

        return self._add(figure(header, number, show, unknown="", optional=optional), name)

    def _ratio(
        self, header: str, name: str, scale: float, show: Callable[[float], str]
    ) -> Column[int]:
        """A figure over the trial's time, which means something only if that was measured."""

        def text(row: int) -> str:
            value, time_ms = self._store.number(name, row), self._store.number("time_ms", row)
            is_measured = self._store.words["timing"][row] == "measured"
            return show(scale * value / time_ms) if value and time_ms and is_measured else ""

        column = Column(header, text, lambda row: None, optional=True)
        return self._add(column, name, lambda store: store.per_ms(name, scale))

    def _text(
        self, header: str, name: str, show: Callable[[str], str] = str, optional: bool = False
    ) -> Column[int]:
        def tone(row: int) -> str | None:
            return "bad" if name == "status" and self._store.words[name][row] != "ok" else None

        def text(row: int) -> str:
            is_reused = name == "status" and self._store.number("reused", row)
            return show(self._store.words[name][row]) + (", reused" if is_reused else "")

        column = Column(header, text, tone=tone, optional=optional)
        return self._add(column, name, lambda store: store.words[name].ranks())

    def _shape(self, row: int) -> str:
        words, groups = self._store.words, self._state.trials.groups
        return self._shapes.of(words["kernel"][row], values_in(words["shape"][row]), groups)

    def _time(self, row: int) -> str:
        words, number = self._store.words, self._store.number
        how = (words["timing"][row], None, words["throttled"][row])
        return wording.labelled_time(number("time_ms", row), *how, number("contended", row))

    def _timed_by(self, row: int) -> str:
        return wording.TIMED_BY_LABELS.get(self._store.words["timed_by"][row], "")

    def _gpu_peak(self, row: int) -> str:
        if (peak_bytes := self._store.number("gpu_peak_bytes", row)) is None:
            return ""
        return ("" if self._store.number("gpu_peak_exact", row) else "≥ ") + format_size(peak_bytes)
