"""Several parts' winners and causes. Times from different models of GPU are never compared."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from gpumon.protocol.events import Retimed, Trial
from gpumon.protocol.records import Finalist
from gpumon.state.causes import Cause, Causes
from gpumon.state.run import RunState
from gpumon.state.winners import Group

_KEPT = 32


def device_of(state: RunState, group: Group) -> str | None:
    if group.device:
        return group.device
    if state.request.job is None:
        return state.first_device or (state.plan.device_name if state.plan else None)
    used = {state.gpus[t.gpu].name for t in group.fastest if t.gpu and t.gpu in state.gpus}
    return " + ".join(sorted(used)) or None


def merged_group(groups: Sequence[Group], device: str | None) -> Group:
    """Each part has re-timed its own finalists. The winner is the best of those timings."""
    first = groups[0]
    merged = Group(first.kernel, first.shape, sum(each.ok for each in groups), device=device)
    merged.untimed = next((each.untimed for each in groups if each.untimed), None)
    timed = [each for each in groups if each.fastest]
    is_final = bool(timed) and all(each.final for each in timed)
    entrants: list[tuple[float, Trial, Finalist | None, Retimed | None]] = []
    for group in timed:
        if is_final and group.final and group.final.finalists:
            trials = {trial.candidate.id: trial for trial in group.fastest}
            finalists = (each for each in group.final.finalists if each.id in trials)
            entrants += [(f.time_ms or 0, trials[f.id], f, group.final) for f in finalists]
        else:
            entrants += [(t.outcome.time_ms or 0, t, None, None) for t in group.fastest[:3]]
    entrants.sort(key=lambda each: each[0])
    configs: set[bytes] = set()
    ids: set[int] = set()
    finalists_kept = []
    for _, trial, finalist, _ in entrants[:_KEPT]:
        if (config := msgspec.json.encode(trial.candidate.config)) in configs:
            continue  # ranks try the same ones, and none ties with itself
        configs.add(config)
        if trial.candidate.id in ids:
            trial = replace(trial, candidate=replace(trial.candidate, id=-len(ids)))
        ids.add(trial.candidate.id)
        merged.fastest.append(trial)
        finalists_kept += [replace(finalist, id=trial.candidate.id)] if finalist else []
    if entrants and (final := entrants[0][3]):
        merged.final = replace(final, finalists=finalists_kept)
    merged.fastest.sort(key=lambda trial: trial.outcome.time_ms or 0)
    return merged


def _sum(causes: Sequence[Cause]) -> Cause:
    total = copy.copy(causes[0])
    for each in causes[1:]:
        total.trials += each.trials
        total.counted += each.counted
        total.left_bytes += each.left_bytes
        total.peaks_bytes += each.peaks_bytes
        total.peak_bytes = max(total.peak_bytes, each.peak_bytes)
        if each.gpu_left_bytes is not None:
            total.gpu_left_bytes = (total.gpu_left_bytes or 0) + each.gpu_left_bytes
        if each.gpu_peak_bytes is not None:
            total.gpu_peak_bytes = max(total.gpu_peak_bytes or 0, each.gpu_peak_bytes)
    return total


def merged_causes(parts: Iterable[Causes]) -> Causes:
    kernels: defaultdict[str, list[Cause]] = defaultdict(list)
    values: defaultdict[tuple[str, str, str], list[Cause]] = defaultdict(list)
    for causes in parts:
        for kernel, cause in causes.kernels.items():
            kernels[kernel].append(cause)
        for kernel, named in causes.parameters.items():
            for name, by_value in named.items():
                for value, cause in by_value.items():
                    values[kernel, name, value].append(cause)
    merged = Causes({k: _sum(each) for k, each in kernels.items()}, {k: {} for k in kernels})
    for (kernel, name, value), each in values.items():
        merged.parameters.setdefault(kernel, {}).setdefault(name, {})[value] = _sum(each)
    return merged
