"""The model's process. It answers the backend on its standard input, which is a socket."""

import contextlib
import json
import math
import os
import random
import sys
from collections import defaultdict
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from gpumon import prctl
from gpumon.backend.sweep.strategies import AskModel, ModelAnswer, ModelSetup
from gpumon.errors import GpumonError
from gpumon.protocol.events import encode
from gpumon.protocol.records import Candidate
from gpumon.search.model import Model
from gpumon.search.strategy import List, Listed, Told
from gpumon.views.wording import counted

_KEPT = 200
"""Of one kernel and shape of a large run: this many of the fastest, and as many others."""


def _results_of(place: str) -> Iterator[Told]:
    from gpumon.sources.opening import open_source  # only a warm start needs it

    groups: defaultdict[tuple[str, str], list[tuple[float, str]]] = defaultdict(list)
    generator = random.Random(0)
    with contextlib.closing(open_source(place)) as source:
        for table in source.trial_tables():
            for row in table.select(["kernel", "shape", "config", "status", "time_ms"]).to_pylist():
                time_ms = row["time_ms"] if row["status"] == "ok" else math.inf
                if time_ms is not None and row["status"] != "skipped":
                    groups[row["kernel"], row["shape"]].append((time_ms, row["config"]))
            for rows in groups.values():
                if len(rows) > 2 * _KEPT:
                    rows.sort()
                    rows[_KEPT:] = generator.sample(rows[_KEPT:], _KEPT)
    for (kernel, shape), rows in groups.items():
        for time_ms, config in rows:
            candidate = Candidate(0, kernel, json.loads(shape), json.loads(config))
            yield Told(candidate, time_ms if time_ms < math.inf else None, source=place)


def _warm_up(model: Model, place: str, sample: list[Candidate]) -> str:
    """A kernel goes by its name. Another tuner may call it otherwise, so then by its parameters."""
    parameters: defaultdict[str, set[str]] = defaultdict(set)
    for each in sample:
        parameters[each.kernel] |= each.config.keys()
    try:
        results = list(_results_of(place))
    except GpumonError as error:  # it may have been deleted before a resume
        return f"The model starts without {place}. {error}"
    unmatched = parameters.keys() - {each.candidate.kernel for each in results}
    used = 0
    for told in results:
        candidate = told.candidate
        names = candidate.config.keys()
        alike = [k for k in sorted(unmatched) if parameters[k] <= names or parameters[k] > names]
        for kernel in [candidate.kernel] if candidate.kernel in parameters or not alike else alike:
            model.tell(replace(told, candidate=replace(candidate, kernel=kernel)))
            used += not parameters.get(kernel, set()).isdisjoint(candidate.config)
    if not used:
        return f"The model starts without {place}, which has no times of {', '.join(parameters)}."
    return f"The model starts from {counted(used, 'result')} of {place}."


def main() -> None:
    prctl.die_with_parent(int(sys.argv[1]))
    lines = iter(sys.stdin.buffer)
    setup = msgspec.json.decode(next(lines), type=ModelSetup)
    model = Model(setup.seed, setup.max_trials, setup.stops_itself, setup.keeps_first)
    places, notes = setup.warm_start, []
    decoder: msgspec.json.Decoder[Listed | Told | AskModel]
    decoder = msgspec.json.Decoder(Listed | Told | AskModel)
    with os.fdopen(os.dup(0), "wb") as answers:
        for message in map(decoder.decode, lines):
            if isinstance(message, Told):
                model.tell(message)
            elif isinstance(message, Listed):
                model.offer(message)
                if message.candidates:
                    notes += [_warm_up(model, each, message.candidates) for each in places]
                    places = ()
            else:
                asked = model.ask()
                candidate, listing = (None, asked) if isinstance(asked, List) else (asked, None)
                answers.write(encode(ModelAnswer(candidate, listing, model.end, notes)))
                answers.flush()
                notes = []


if __name__ == "__main__":
    main()
