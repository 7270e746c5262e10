"""Making one state of several. Each that it makes is new, and shares nothing that will change."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpumon.protocol.events import Found, GpusFound, Notice, Output, Planned, StateChanged, Trial
from gpumon.protocol.records import LIVE_STATES, Gpu, PartState, Request
from gpumon.state import thinning
from gpumon.state.dots import Staircase
from gpumon.state.findings import Finding, notice_of_part, of_part
from gpumon.state.merging import curves, results
from gpumon.state.merging.numbering import Numbering
from gpumon.state.merging.timeline import Alignment, Clock
from gpumon.state.parts import Part, PartKind, state_of_all
from gpumon.state.present import TOTAL, ProcessState
from gpumon.state.progress import WorkClock
from gpumon.state.run import BUCKETS, KEPT_EXAMPLES, RunState
from gpumon.state.series import Series, SeriesSet
from gpumon.state.winners import Group, group_key


@dataclass
class Piece:
    """A part as it stands. ``standing`` and ``reason`` are what is known beyond its own account."""

    key: str
    kind: PartKind
    index: int
    label: str
    state: RunState | None = None
    place: str | None = None
    standing: PartState | None = None
    reason: str | None = None
    host: str | None = None
    is_superseded: bool = False
    """A rank that was started again."""

    @property
    def title(self) -> str:
        return self.label if self.kind == "source" else self.label.capitalize()

    def source(self, name: str) -> str:
        return f"{self.label}/{name}"


@dataclass
class _Taken:
    """How much of a part's history has been taken in."""

    notices: int = 0
    outputs: int = 0
    ended: dict[str, ProcessState] = field(default_factory=dict)


_Started = list[tuple[Piece, RunState]]


def part_of(piece: Piece) -> Part:
    name = (piece.kind, piece.index, piece.label)
    if (state := piece.state) is None:
        return Part(*name, piece.standing or "absent", piece.reason, host=piece.host)
    standing, plan, is_sweep = piece.standing or state.state, state.plan, not state.request.job
    own_reason = state.status.reason if standing == state.state else None
    return Part(
        *name,
        standing,
        " ".join(filter(None, (own_reason, piece.reason))) or None,
        piece.place,
        piece.host or (state.began and state.began.host) or None,
        state.began.pid if state.began else None,
        len(state.starts),
        plan.device_name if plan and is_sweep else None,
        state.done,
        state.done - state.statuses["ok"],
        plan.total if plan and is_sweep else None,
        state.left_s(),
        state.total_bytes if state.is_live else None,
        state.peak_total_bytes,
        state.limit_bytes,
    )


def shifted(trial: Trial, piece: Piece, clock: Clock) -> Trial:
    return replace(trial, time_s=clock.of(trial.time_s), source=piece.source(trial.source))


def retold(found: Found, piece: Piece, clock: Clock, keeps_series: bool) -> Found:
    series = found.series if keeps_series else f"{piece.label}: {found.series}"
    return of_part(replace(found, time_s=clock.of(found.time_s), series=series), piece.title)


def visible_gpus(state: RunState) -> list[Gpu]:
    """A node's other cards belong to other jobs."""
    used = state.gpus_in_use()
    return [gpu for gpu in state.gpus.values() if gpu.visible is not False or gpu.uuid in used]


class Merger:
    def __init__(self, request: Request) -> None:
        self._request = request
        self.timeline, self.numbering = Alignment(), Numbering()
        self.kernels: dict[str, int] = {}
        self._taken: defaultdict[str, _Taken] = defaultdict(_Taken)
        self._history = RunState(request)

    def take_in(self, pieces: Sequence[Piece]) -> _Started:
        """Place the parts' new backends in time, and number their new trials."""
        started = [(piece, piece.state) for piece in pieces if piece.state]
        self.timeline.place({piece.key: state for piece, state in started})
        self.numbering.extend({piece.key: state.done for piece, state in started})
        return started

    def merge(self, pieces: Sequence[Piece]) -> RunState:
        started, merged = self.take_in(pieces), RunState(self._request)
        merged.parts = [part_of(piece) for piece in pieces]
        merged.time_s = max((self._clock(p).of(state.time_s) for p, state in started), default=0.0)
        self._take_progress(merged, pieces, started)
        self._take_history(merged, started)
        self._take_processes(merged, started)
        self._take_gpus(merged, started)
        self._take_findings(merged, started)
        self._take_trials(merged, started)
        self._take_winners(merged, started)
        self._take_curves(merged, started)
        return merged

    def drawn(self, piece: Piece, state: RunState) -> curves.Drawn:
        gpus = [gpu.uuid for gpu in visible_gpus(state)]
        gpus += [uuid for uuid in state.gpu_memory if uuid not in state.gpus]
        return curves.Drawn(piece.label, piece.kind, self._clock(piece), state.series_sets(), gpus)

    def _clock(self, piece: Piece) -> Clock:
        return self.timeline.clocks[piece.key]

    def _take_progress(self, merged: RunState, pieces: Sequence[Piece], started: _Started) -> None:
        parts = [part for part, p in zip(merged.parts, pieces, strict=True) if not p.is_superseded]
        states = [state for _, state in started]
        whole = state_of_all(part.state for part in parts)
        refused = [s for s in states if s.status.bad_input and not s.is_live]
        is_refused = whole not in LIVE_STATES and bool(refused) and len(refused) == len(states)
        merged.status = StateChanged(merged.time_s, whole, _reason(whole, parts), is_refused)
        merged.starts = list(self.timeline.starts)
        if merged.starts:
            hosts = {part.host for part in parts if part.host}
            pid = states[0].began.pid if len(states) == 1 and states[0].began else None
            host = hosts.pop() if len(hosts) == 1 else ""
            merged.began = replace(merged.starts[-1], pid=pid, host=host, memory_bytes=None)
        merged.done = sum(state.done for state in states)
        merged.plan = _plan(states, parts, self._request)
        merged.first_device = merged.plan.device_name if merged.plan else None
        if states:
            live = [state for state in states if state.is_live]
            merged.limits, merged.caps = (live or states)[0].limits, Series()
            merged.caps.add(0, merged.limits.max_rss_bytes)
            worked_s = sum(state.clock.worked_s(state.time_s) for state in states)
            merged.clock = WorkClock(worked_s / max(len(states), _expected(parts)))
        codes = [s.exit_code for p, s in started if s.exit_code is not None and not p.is_superseded]
        merged.exit_code = next(filter(None, codes), 0) if codes and not merged.is_live else None
        merged.steps = next(
            (
                [replace(e, time_s=self._clock(p).of(e.time_s)) for e in s.steps]
                for p, s in started
                if s.steps
            ),
            [],
        )

    def _take_history(self, merged: RunState, started: _Started) -> None:
        """Notices and output only ever grow at their ends, as a single run's do."""
        notices: list[Notice] = []
        outputs: list[tuple[str, Output]] = []
        for piece, state in started:
            taken, clock = self._taken[piece.key], self._clock(piece)
            notices += [
                notice_of_part(replace(each, time_s=clock.of(each.time_s)), piece.title)
                for each in state.notices[taken.notices :]
            ]
            if (new := state.output_count - taken.outputs) > 0:
                outputs += [
                    (f"{piece.label}, {who}", replace(each, time_s=clock.of(each.time_s)))
                    for who, each in list(state.outputs)[-new:]
                ]
            taken.notices, taken.outputs = len(state.notices), state.output_count
        history = self._history
        history.notices += sorted(notices, key=lambda notice: notice.time_s)
        history.outputs += sorted(outputs, key=lambda output: output[1].time_s)
        history.output_count += len(outputs)
        merged.notices, merged.outputs = list(history.notices), copy.copy(history.outputs)
        merged.output_count = history.output_count

    def _take_processes(self, merged: RunState, started: _Started) -> None:
        for piece, state in started:
            ended = self._taken[piece.key].ended
            for source, process in state.processes.items():
                if (copied := ended.get(source)) is None:
                    copied = copy.copy(process)  # a quarter of the cost of dataclasses.replace
                    vars(copied).update(
                        source=piece.source(source),
                        owner=process.owner and piece.source(process.owner),
                        allocators=dict(process.allocators),
                        doing=None,
                        last_began_s=None,
                        part=piece.label,
                    )
                    if not process.alive:
                        ended[source] = copied
                merged.processes[copied.source] = copied
        merged.alive = {source: each for source, each in merged.processes.items() if each.alive}
        sampled = [state for _, state in started if state.peak_total_bytes]
        live = [state for state in sampled if state.is_live] or sampled
        merged.total_bytes = sum(state.total_bytes or 0 for state in live) or None
        swaps = [state.job_swap_bytes for state in live if state.job_swap_bytes is not None]
        merged.job_swap_bytes = sum(swaps) if swaps else None
        peaks = [state.peak_swap_bytes for state in sampled if state.peak_swap_bytes is not None]
        merged.peak_swap_bytes = max(peaks, default=None)
        merged.peak_total_bytes = max((s.peak_total_bytes or 0 for s in sampled), default=None)
        merged.host_figures = dict(sampled[0].host_figures) if len(sampled) == 1 else {}

    def _take_gpus(self, merged: RunState, started: _Started) -> None:
        is_spread = len({part.host for part in merged.parts if part.host}) > 1
        for _, state in started:
            host = state.began.host if is_spread and state.began else None
            here = {gpu.uuid for gpu in state.gpus_found.gpus} if state.gpus_found else set()
            for gpu in visible_gpus(state):
                merged.gpus[gpu.uuid] = replace(gpu, host=host or None) if gpu.uuid in here else gpu
                if gpu.uuid in state.gpu_figures:
                    merged.gpu_figures[gpu.uuid] = dict(state.gpu_figures[gpu.uuid])
        if found := [state.gpus_found for _, state in started if state.gpus_found]:
            problem = None if merged.gpus else found[0].problem
            merged.gpus_found = GpusFound(0, list(merged.gpus.values()), problem, found[0].note)

    def _take_findings(self, merged: RunState, started: _Started) -> None:
        names = Counter(
            name
            for _, state in started
            for name in {*(s for _, s in state.findings), *(s for _, s in state.verdicts)}
        )
        for piece, state in started:
            clock, is_file = self._clock(piece), piece.kind == "source"
            for each in state.findings.values():
                found = retold(each.found, piece, clock, is_file and names[each.found.series] == 1)
                finding = Finding(clock.of(each.first_alert_s), found)
                merged.findings[finding.key] = finding
            for (metric, source), verdict in state.verdicts.items():
                if source in state.processes:
                    source = piece.source(source)
                elif source not in merged.gpus and not (is_file and names[source] == 1):
                    source = f"{piece.label}: {source}"
                merged.verdicts[metric, source] = verdict

    def _take_trials(self, merged: RunState, started: _Started) -> None:
        for piece, state in started:
            merged.statuses.update(state.statuses)
            merged.compiled_count += state.compiled_count
            numbers, clock = self.numbering.of(piece.key), self._clock(piece)
            for own, kept in ((state.failures, merged.failures), (state.compiled, merged.compiled)):
                kept += [
                    (int(numbers[number - 1]), shifted(trial, piece, clock))
                    for number, trial in own[: max(0, KEPT_EXAMPLES - len(kept))]
                    if 0 < number <= len(numbers)
                ]
            for kernel in state.kernels:
                self.kernels.setdefault(kernel, len(self.kernels))
        merged.kernels = dict(self.kernels)
        merged.counted_causes = results.merged_causes(state.causes() for _, state in started)
        merged.causes_counted = merged.done

    def _take_winners(self, merged: RunState, started: _Started) -> None:
        found = [
            (piece, state, group, results.device_of(state, group))
            for piece, state in started
            for group in state.groups.values()
        ]
        is_mixed = len({device for *_, device in found if device}) > 1
        groups: defaultdict[tuple[str, str | None], list[Group]] = defaultdict(list)
        stairs: defaultdict[str, list[tuple[Staircase, Clock]]] = defaultdict(list)
        owners: dict[int, Piece] = {}
        for piece, state, group, device in found:
            device = device if is_mixed else None
            groups[group_key(group.kernel, group.shape), device].append(group)
            owners |= {id(trial.outcome): piece for trial in group.fastest}
            if steps := state.best_so_far.get(group.key):
                key = group_key(group.kernel, group.shape, device)
                stairs[key].append((steps, self._clock(piece)))
        places = {key: n for n, key in enumerate(dict.fromkeys(key for key, _ in groups))}
        for key, device in sorted(groups, key=lambda each: (places[each[0]], each[1] or "")):
            group = results.merged_group(groups[key, device], device)
            pieces = (owners[id(trial.outcome)] for trial in group.fastest)
            pairs = zip(group.fastest, pieces, strict=True)
            group.fastest = [shifted(trial, piece, self._clock(piece)) for trial, piece in pairs]
            merged.groups[group.key] = group
        merged.best_so_far = {key: curves.lowest(each) for key, each in stairs.items()}

    def _take_curves(self, merged: RunState, started: _Started) -> None:
        bucket_s = thinning.bucket_for(merged.time_s, BUCKETS)
        merged.bucket_s = max([bucket_s, *(state.bucket_s for _, state in started)])
        merged.thinned_until_s = merged.time_s
        sets = curves.merged_sets([self.drawn(piece, state) for piece, state in started], bucket_s)
        merged.host, merged.gpu_memory = SeriesSet(sets.pop("host")), SeriesSet(sets.pop("gpus"))
        merged.job_gpu_memory = SeriesSet(sets.pop("job", {}))
        for name, each in sets.items():
            merged.bands[name.removeprefix("bands of ")] = SeriesSet(each)
        if TOTAL in merged.host and merged.peak_total_bytes:
            merged.peak_total_bytes = max(merged.peak_total_bytes, merged.host[TOTAL].peak or 0)
        dots = [
            curves.renumbered(
                state.dots,
                self._clock(piece),
                [self.kernels[kernel] for kernel in state.kernels],
                self.numbering.of(piece.key),
            )
            for piece, state in started
        ]
        merged.dots = curves.merged_dots(dots, bucket_s)


def _expected(parts: Sequence[Part]) -> int:
    return sum(part.state != "absent" for part in parts)


def _plan(states: Sequence[RunState], parts: Sequence[Part], request: Request) -> Planned | None:
    """Until every shard has counted its candidates, the total is an estimate."""
    plans = [state.plan for state in states if state.plan]
    if not plans:
        return None
    total, is_exact = sum(plan.total for plan in plans), all(plan.exact for plan in plans)
    if request.parts and (unknown := _expected(parts) - len(plans)) > 0:
        total, is_exact = total + round(unknown * total / len(plans)), False
    devices = {state.first_device for state in states} | {plan.device_name for plan in plans}
    device_name = " + ".join(sorted(filter(None, devices)))
    names = [part.label for part in parts] if parts[0].kind == "source" else [plans[0].name]
    return replace(
        plans[0],
        name=" + ".join(names),
        device_name=f"{len(parts):,} ranks" if parts[0].kind == "rank" else device_name,
        kernels=list(dict.fromkeys(kernel for plan in plans for kernel in plan.kernels)),
        total=total,
        exact=is_exact,
    )


def _reason(whole: str, parts: Sequence[Part]) -> str | None:
    if whole in LIVE_STATES:
        is_waiting = all(part.state not in LIVE_STATES for part in parts)
        return "Waiting in Slurm's queue." if is_waiting else None
    if whole == "finished":
        is_futile = any(part.total for part in parts) and all(p.done == p.failed for p in parts)
        return "No candidate worked." if is_futile else None
    alike = [part for part in parts if part.state == whole]
    if not alike or not (reason := alike[0].reason):
        return None
    if len(alike) == _expected(parts) and all(part.reason == reason for part in alike):
        return reason
    more = f" (and {len(alike) - 1:,} more)" if len(alike) > 1 else ""
    return f"{alike[0].label.capitalize()}{more}: {reason}"
