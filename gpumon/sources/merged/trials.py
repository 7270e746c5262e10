"""Several parts' trials as one table, with ``shard`` and ``host`` columns."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpumon.runlog.past.arrow_tables import rows_between
from gpumon.runlog.past.trial_table import to_table
from gpumon.runlog.source import Source
from gpumon.state.placement import Placement
from gpumon.state.trials import Trials

_KEPT_TRIALS = 2000


class Share:
    """A part's trials, as of one moment."""

    def __init__(self, place: Placement, source: Source, at_outset: int, trials: Trials) -> None:
        self.place, self.source, self.at_outset = place, source, at_outset
        self.numbers = place.trial_numbers
        self.latest, self.starts_s = trials.latest[-_KEPT_TRIALS:], trials.starts_s[-_KEPT_TRIALS:]
        """Those that came since the run was opened need not be read again."""

    def tables(self, first: int, stop: int) -> Iterator[Any]:
        """By its own numbers."""
        if first >= stop:
            return
        forgotten = len(self.numbers) - len(self.latest)
        if first > max(forgotten, self.at_outset):
            span = slice(first - 1 - forgotten, stop - 1 - forgotten)
            yield self._relabelled(to_table(self.latest[span], first, self.starts_s[span]))
            return
        for table in self.source.trial_tables(range(first, stop)):
            table = rows_between(table, "trial", first, stop - 1)
            if len(table):
                yield self._relabelled(table)

    def _relabelled(self, table: Any) -> Any:
        times_s, clock = table["time_s"].to_numpy(), self.place.clock
        merged_s = clock.of_all(times_s)
        hosts = pa.array([stint.host or None for stint in clock.stints] or [None], pa.string())
        changed = {
            "trial": pa.array(self.numbers[table["trial"].to_numpy() - 1]),
            "time_s": pa.array(merged_s.round(6)),
            "began_s": pa.array((table["began_s"].to_numpy() + merged_s - times_s).round(6)),
            "source": pc.binary_join_element_wise(self.place.source(""), table["source"], ""),
            "shard": pa.array(np.full(len(table), self.place.index, np.int64)),
            "host": hosts.take(clock.indices(times_s)),
        }
        return pa.table({name: table[name] for name in table.column_names} | changed)


def merged_tables(shares: Sequence[Share], numbers: range | None) -> Iterator[Any]:
    """In order of number. Only what came since the run was opened is held at once."""
    later = []
    for share in shares:
        first, stop = 1, len(share.numbers) + 1
        if numbers is not None:
            first, stop = np.searchsorted(share.numbers, (numbers.start, numbers.stop)) + 1
        yield from share.tables(int(first), min(int(stop), share.at_outset + 1))
        later.append(share.tables(max(int(first), share.at_outset + 1), int(stop)))
    if tables := [table for each in later for table in each]:
        yield pa.concat_tables(tables, promote_options="default").sort_by("trial")
