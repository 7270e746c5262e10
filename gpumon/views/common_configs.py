"""What two runs both tried. A search's best time says as much of the search as of the code."""

import json
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from gpumon.protocol.events import Trial
from gpumon.runlog.source import Source
from gpumon.state.run import RunState
from gpumon.state.winners import Group, Winner

GroupKey = tuple[str, str, str | None]
"""A kernel, its shape, and the model of GPU if the runs have several."""
_Tried = dict[str, tuple[float | None, int]]
"""By config: its first time, unless it failed, and its trial's number."""
_COLUMNS = ("trial", "kernel", "shape", "config", "status", "time_ms", "first_ms", "gpu", "shard")


def spelled(values: dict[str, Any]) -> str:
    return json.dumps(values, sort_keys=True)


def has_kept(group: Group, winner: Winner) -> bool:
    """Whether it is known, without reading the trials, to have tried the other run's winner."""
    return any(each.candidate.config == winner.trial.candidate.config for each in group.fastest)


def is_whole_search(state: RunState) -> bool:
    request = state.request
    is_limited = request.sample_seed is not None or request.trials or request.budget_s
    return state.state == "finished" and not is_limited and request.part is None


class TriedConfigs:
    """Of some of a run's kernels and shapes."""

    def __init__(self, source: Source, state: RunState, wanted: Collection[GroupKey]) -> None:
        self._source = source
        self._tried: defaultdict[GroupKey, _Tried] = defaultdict(dict)
        by_device = any(device for *_, device in wanted)
        models = {part.index: part.device for part in state.parts}
        for table in source.trial_tables() if wanted else ():
            for row in table.select([n for n in _COLUMNS if n in table.schema.names]).to_pylist():
                card = state.gpus.cards.get(row["gpu"] or "")
                model = card.name if card else models.get(row.get("shard")) or state.first_device
                key = row["kernel"], spelled(json.loads(row["shape"])), model if by_device else None
                if key in wanted:
                    self._add(self._tried[key], row)

    def of(self, key: GroupKey) -> Collection[str]:
        return self._tried[key].keys()

    def best(self, key: GroupKey, configs: Collection[str]) -> Winner | None:
        """By first timings, since only a run's own fastest are timed again."""
        timed = (
            (ms, number) for c, (ms, number) in self._tried[key].items() if ms and c in configs
        )
        trial: Trial | None = (best := min(timed, default=None)) and self._source.trial(best[1])
        if trial is None:
            return None
        outcome = trial.outcome
        return Winner(
            trial,
            outcome.first_ms or outcome.time_ms,
            outcome.spread_ms,
            device=key[2],
            timed_by=outcome.timed_by,
            contended=trial.contended,
        )

    @staticmethod
    def _add(tried: _Tried, row: dict[str, Any]) -> None:
        config = spelled(json.loads(row["config"]))
        time_ms = row.get("first_ms") or row["time_ms"] if row["status"] == "ok" else None
        earlier_ms, _ = tried.get(config, (None, 0))
        if earlier_ms is None or (time_ms and time_ms < earlier_ms):  # ranks try the same ones
            tried[config] = time_ms, row["trial"]
