"""``gpumon.load``: a run for a notebook or a script."""

import contextlib
import io
import json
import os
import warnings
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from gpumon.formats.exports.losses import count_losses
from gpumon.formats.exports.stretch import Excerpt
from gpumon.formats.exports.tables import TABLES
from gpumon.probe.site._gpumon_probe.winners import look_up
from gpumon.sources.opening import open_sources
from gpumon.views.portable_winners import portable
from gpumon.views.report import report

if TYPE_CHECKING:
    import pyarrow as pa


class LoadedRun:
    """``report`` is as ``report --json`` gives it. It and ``best`` are as of the loading."""

    def __init__(self, names: list[str]) -> None:
        self._source = open_sources(names)
        weakref.finalize(self, self._source.close)
        with self._warning_of_damage():
            state = self._source.snapshot()
        self._winners = portable(self._source.origin, state)
        self.report: dict[str, Any] = json.loads(json.dumps(report(self._source.origin, state)))

    def table(
        self, name: Literal["trials", "best", "samples", "steps", "events"] = "trials"
    ) -> "pa.Table":
        """As ``export --table`` gives it."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        from gpumon.formats.exports.table_files import write_parquet, write_table

        if name not in TABLES:
            raise ValueError(f"There is no table {name!r}. Choose from: {', '.join(TABLES)}.")
        with self._warning_of_damage():
            write_table(file := io.BytesIO(), TABLES[name], Excerpt(self._source), write_parquet)
            count_losses(self._source)
        reader = pq.ParquetFile(pa.BufferReader(file.getvalue()), pre_buffer=False)
        return reader.read(use_threads=False)  # see arrow_tables

    def best(self, kernel: str, /, **shape: Any) -> dict[str, Any]:
        """The winning config of the nearest tuned shape. Raises KeyError if there is none."""
        return look_up(self._winners, kernel, shape)

    def __repr__(self) -> str:
        run, trials = self.report["run"], self.report["trials"]["total"]
        return f"<gpumon run {run['name']!r}: {run['state']}, {trials:,} trials>"

    @contextlib.contextmanager
    def _warning_of_damage(self) -> Iterator[None]:
        known = set(self._source.damage.warnings)
        yield
        for warning in self._source.damage.warnings:
            if warning not in known:
                warnings.warn(f"gpumon: {warning}", stacklevel=4)


def load(source: str | os.PathLike[str], *more: str | os.PathLike[str]) -> LoadedRun:
    """Open a run, an archive, another tool's file or ``HOST:RUN``. Several are read as one."""
    return LoadedRun([os.path.expanduser(each) for each in (source, *more)])  # noqa: PTH111
