"""Tables of trials as they were recorded, brought up to each trial's final outcome."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpumon.protocol.records import Request
from gpumon.runlog.reader import FolderReader
from gpumon.state.revisions import Revisions
from gpumon.state.run import RunState
from gpumon.state.winners import group_key


def with_final_outcomes(run: Path, request: Request, tables: Iterable[Any]) -> Iterator[Any]:
    revisions = _revisions_in(run, request) if request.job is None or request.job.tune else {}
    ids = pa.array({key for each in revisions.values() for key in each.by_id}, pa.int64())
    for table in tables:
        yield _revised(table, revisions, ids) if revisions else table


def _revisions_in(run: Path, request: Request) -> dict[str, Revisions]:
    state, reader = RunState(request), FolderReader(run, samples=False)
    for batch in reader.overview(check=False):
        batch.apply_to(state)
    for event in reader.events():
        state.apply(event)
    found: dict[str, Revisions] = {}
    for group in state.trials.groups.values():
        if group.revisions:
            key = group_key(group.kernel, group.shape)
            found.setdefault(key, Revisions()).add(group.revisions)
    return found


def _revised(table: Any, revisions: dict[str, Revisions], ids: Any) -> Any:
    is_named = pc.or_(pc.is_in(table["id"], ids), table["output_class"].is_valid()).combine_chunks()
    rows, none = table.filter(is_named), Revisions()
    keys = (rows[name].to_pylist() for name in ("kernel", "shape", "id", "output_class"))
    changes = [
        revisions.get(f"{kernel} {shape}", none).changes(candidate_id, output_class)
        for kernel, shape, candidate_id, output_class in zip(*keys, strict=True)
    ]
    for name in set().union(*changes).intersection(table.schema.names):
        pairs = zip(changes, rows[name].to_pylist(), strict=True)
        values = pa.array([each.get(name, old) for each, old in pairs], rows[name].type)
        column = pc.replace_with_mask(table[name].combine_chunks(), is_named, values)
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table
