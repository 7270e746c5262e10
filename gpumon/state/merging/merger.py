"""Making one state of several. Each that it makes is new, and shares nothing that will change."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpumon.protocol import metrics
from gpumon.protocol.events import Found
from gpumon.protocol.records import PartState, Request
from gpumon.state.curves import BUCKETS, Curves
from gpumon.state.findings import Finding, of_part
from gpumon.state.gpus import Gpus
from gpumon.state.host import HostFigures
from gpumon.state.inspections import Inspections
from gpumon.state.log import Log
from gpumon.state.merging.alignment import Alignment
from gpumon.state.merging.numbering import Numbering
from gpumon.state.parts import Part
from gpumon.state.placement import PartKind, Placed, Placement
from gpumon.state.processes import TOTAL, Processes
from gpumon.state.run import RunState
from gpumon.state.series import bucket_for
from gpumon.state.steps import Steps
from gpumon.state.trials import Trials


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

    def summary(self) -> Part:
        name = (self.kind, self.index, self.label)
        if (state := self.state) is None:
            return Part(*name, self.standing or "absent", self.reason, host=self.host)
        standing, plan = self.standing or state.state, None if state.request.job else state.plan
        own_reason = state.status.reason if standing == state.state else None
        return Part(
            *name,
            standing,
            " ".join(filter(None, (own_reason, self.reason))) or None,
            self.place,
            self.host or (state.began and state.began.host) or None,
            state.began.pid if state.began else None,
            len(state.starts),
            plan.device_name if plan else None,
            state.done,
            state.trials.failed,
            plan.total if plan else None,
            state.left_s(),
            state.host.total_bytes if state.is_live else None,
            state.host.peak_total_bytes,
            state.limit_bytes,
            state.exit_code,
        )


def placed_finding(found: Found, place: Placement, keeps_series: bool) -> Found:
    series = found.series if keeps_series else f"{place.label}: {found.series}"
    alarm_s = None if found.alarm_s is None else place.clock.of(found.alarm_s)
    return of_part(replace(found, series=series, alarm_s=alarm_s), place.title)


class Merger:
    """It remembers where it placed each part's times, trials and kernels, so that none moves."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.alignment, self.numbering = Alignment(), Numbering()
        self._kernels: dict[str, int] = {}
        self._log = Log()
        self._logged: dict[str, tuple[int, int]] = {}

    def place(self, pieces: Sequence[Piece]) -> Placed[RunState]:
        """Of those that have started."""
        started = [(piece, piece.state) for piece in pieces if piece.state]
        self.alignment.place({piece.key: state for piece, state in started})
        self.numbering.extend({piece.key: state.done for piece, state in started})
        hosts = {
            piece.host or (piece.state and piece.state.began and piece.state.began.host)
            for piece in pieces
        }
        is_spread = len(set(filter(None, hosts))) > 1
        return [(self._placement(piece, state, is_spread), state) for piece, state in started]

    def merge(self, pieces: Sequence[Piece]) -> RunState:
        placed = self.place(pieces)
        time_s = max((place.clock.of(state.time_s) for place, state in placed), default=0.0)
        merged = RunState(
            self._request,
            time_s,
            starts=list(self.alignment.starts),
            parts=[piece.summary() for piece in pieces],
            processes=Processes.merge([(place, own.processes) for place, own in placed]),
            host=HostFigures.merge([(place, own.host) for place, own in placed]),
            gpus=Gpus.merge([(place, own.gpus) for place, own in placed]),
            trials=Trials.merge([(place, own.trials) for place, own in placed], self._kernels),
            curves=Curves.merge(
                [(p, own.curves) for p, own in placed], bucket_for(time_s, BUCKETS)
            ),
            steps=Steps.merge([(place, own.steps) for place, own in placed]),
            inspections=Inspections.merge([(place, own.inspections) for place, own in placed]),
            log=self._log.merge_news([(place, own.log) for place, own in placed], self._logged),
        )
        current = [
            part for part, p in zip(merged.parts, pieces, strict=True) if not p.is_superseded
        ]
        merged.merge_headers([own for _, own in placed], current)
        merged.curves.thinned_until_s = time_s
        if peak_bytes := merged.host.peak_total_bytes:
            together_bytes = merged.curves.get(metrics.RSS, TOTAL).peak or 0
            merged.host.peak_total_bytes = max(peak_bytes, together_bytes)
        _merge_findings(merged, placed)
        return merged

    def _placement(self, piece: Piece, state: RunState, is_spread: bool) -> Placement:
        kernels, cards, used = self._kernels, state.gpus.cards, state.gpus_in_use()
        gpus = {key: g.name for key, g in cards.items() if g.visible is not False or key in used}
        gpus |= {key: "" for key in state.curves.of(metrics.GPU_USED) if key not in cards}
        return Placement(
            piece.key,
            piece.kind,
            piece.index,
            piece.label,
            self.alignment.clocks[piece.key],
            state.is_live,
            self.numbering.of(piece.key),
            [kernels.setdefault(name, len(kernels)) for name in state.trials.kernels],
            gpus,
            None if state.request.job else state.first_device,
            (state.began.host or None) if is_spread and state.began else None,
        )


def _merge_findings(merged: RunState, placed: Placed[RunState]) -> None:
    """A series gets its part's name, unless it is a GPU, or a file's column that no other has."""
    names = Counter(
        name for _, own in placed for name in {name for _, name in (*own.findings, *own.verdicts)}
    )
    for place, own in placed:
        is_file = place.kind == "source"
        for each in own.findings.values():
            keeps_series = is_file and names[each.found.series] == 1
            found = placed_finding(place.clock.shifted(each.found), place, keeps_series)
            finding = Finding(place.clock.of(each.first_alert_s), found)
            merged.findings[finding.key] = finding
        for (metric, source), verdict in own.verdicts.items():
            if source in own.processes.known:
                if (source := place.source(source)) not in merged.processes.known:
                    continue
            elif source not in merged.gpus.cards and not (is_file and names[source] == 1):
                source = f"{place.label}: {source}"
            merged.verdicts[metric, source] = verdict
