"""Samples as an Arrow table that packs into about a byte a reading, and back again.

A row is one reading, and a series' rows follow each other, so that they differ little. ``sample``
counts the segment's samples. The reading is ``count * times / over``, or ``real`` where no whole
count would give it back exactly, or else unknown.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gpumon.protocol.events import Sample
from gpumon.protocol.metrics import Readings

SCHEMA = pa.schema(
    {"metric": pa.string(), "source": pa.string(), "sample": pa.int32(), "count": pa.int64()}
    | {"times": pa.int64(), "over": pa.int32(), "real": pa.float64()}
)
DELTAS = ("sample", "count")
_EXACT_BELOW = 2.0**53
_OVERS = (1, 10, 100, 1000)


def fits(sample: Sample) -> bool:
    """A metric with no readings has a meaning, but would have no row."""
    return all(sample.values.values())


def to_table(samples: Sequence[Sample]) -> Any:
    series: dict[str, dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for index, sample in enumerate(samples):
        for metric, readings in sample.values.items():
            of_metric = series[metric]
            for source, value in readings.items():
                of_metric[source] += (index, value)
    names = [(metric, source) for metric, of_metric in series.items() for source in of_metric]
    if not names:
        return SCHEMA.empty_table()
    pairs = [np.array(series[metric][source], float).reshape(-1, 2) for metric, source in names]
    indices, values = np.concatenate(pairs).T
    which = np.repeat(np.arange(len(names)), list(map(len, pairs)))
    times, over = np.array([_unit_of(each[:, 1]) for each in pairs])[which].T
    is_count = ~np.isnan(values) & (times > 0)
    counts = np.rint(np.where(is_count, values, 0) * over).astype(np.int64) // np.maximum(times, 1)
    columns = [pa.array([name[part] for name in names]).take(which) for part in (0, 1)]
    columns += [indices.astype(np.int32), pa.array(counts, mask=~is_count), times]
    columns += [over.astype(np.int32), pa.array(values, mask=is_count | np.isnan(values))]
    return pa.table(columns, schema=SCHEMA)


def _unit_of(values: Any) -> tuple[int, int]:
    """Pages for an RSS, and tenths for a percentage. No unit is 0 times."""
    known = values[~np.isnan(values)]
    for over in _OVERS:
        if (np.abs(known) < _EXACT_BELOW / over).all():
            counts = np.rint(known * over)
            if (counts / over == known).all():
                return max(1, int(np.gcd.reduce(counts.astype(np.int64)))), over
    return 0, 1


def to_readings(table: Any, samples: int) -> list[Readings]:
    """Raises ValueError if the table is not one of that many samples."""
    readings: list[Readings] = [{} for _ in range(samples)]
    if any(table[name].null_count for name in ("metric", "source", "sample", "times", "over")):
        raise ValueError("a reading has no name")
    if not len(table):
        return readings
    indices, over = table["sample"].to_numpy(), table["over"].to_numpy()
    if indices.min() < 0 or indices.max() >= samples or over.min() < 1:
        raise ValueError("a reading belongs to no sample")
    counts = table["count"].fill_null(0).to_numpy() * table["times"].to_numpy()
    values = counts.astype(object)
    values[over > 1] = (counts / over)[over > 1]
    is_other = table["count"].is_null().to_numpy(zero_copy_only=False)
    values[is_other] = table["real"].filter(is_other).to_pylist()
    codes = [table[name].combine_chunks().dictionary_encode() for name in ("metric", "source")]
    changes = np.any([np.diff(each.indices.to_numpy(), prepend=-1) for each in codes], axis=0)
    edges = [*np.flatnonzero(changes).tolist(), len(table)]
    for start, end in itertools.pairwise(edges):
        metric, source = (each[start].as_py() for each in codes)
        for index, value in zip(indices[start:end].tolist(), values[start:end], strict=True):
            readings[index].setdefault(metric, {})[source] = value
    return readings
