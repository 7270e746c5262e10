"""The HTML report: one file, with no script and nothing to fetch."""

import re
import time
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from gpumon import redact
from gpumon.findings.kinds import by_urgency, in_hindsight, is_grave
from gpumon.formats.exports.charts import COLOURS, charts
from gpumon.formats.exports.stretch import Stretch
from gpumon.protocol import metrics
from gpumon.protocol.events import Trial
from gpumon.runlog.damage import Damage
from gpumon.runlog.source import Origin
from gpumon.state.run import RunState
from gpumon.units import format_clock, format_duration, format_kernel, format_size, printable
from gpumon.views import summaries, wording
from gpumon.views.environment import environment
from gpumon.views.summaries import Grid

_MAX_ROWS = 200
_MAX_FINDINGS = 30
_MAX_SERIES = 24
_MAX_TEXT = 6000
_TONES = {"running": "good", "finished": "good", "failed": "bad"}


@dataclass
class _Failure:
    """Trials whose errors differ only in their numbers."""

    first: Trial
    trials: list[tuple[int, Trial]] = field(default_factory=list)

    @property
    def details(self) -> str:
        outcome = self.first.outcome
        error = outcome.error if outcome.error != wording.first_line(self.first) else None
        parts = (error, outcome.stack, outcome.stderr)
        return "\n\n".join(part.strip("\n")[-_MAX_TEXT:] for part in parts if part)

    @property
    def grid(self) -> Grid:
        grid = summaries.failures(self.trials)
        columns = [0, 1, 2, 3] + [5] * (len({row[5] for row in grid.rows}) > 1)
        return Grid(
            [grid.headers[n] for n in columns], [[r[n] for n in columns] for r in grid.rows]
        )


def _failures(state: RunState) -> list[_Failure]:
    kinds: dict[tuple[str, str], _Failure] = {}
    for number, trial in state.trials.failures:
        key = (trial.outcome.status, re.sub(r"\d+", "0", wording.first_line(trial)))
        kinds.setdefault(key, _Failure(trial)).trials.append((number, trial))
    return sorted(kinds.values(), key=lambda kind: -len(kind.trials))


def _tiles(state: RunState) -> list[tuple[str, str, str]]:
    """Each has a heading, a figure and a remark."""
    tiles = [("Run time", format_duration(state.time_s), wording.outlook(state))]
    if state.done:
        tiles.append(("Trials", f"{state.done:,}", wording.count_statuses(state)))
    if state.steps:
        tiles.append(("Steps", f"{len(state.steps):,}", ""))
    if state.host.peak_total_bytes:
        of_limit = f"of {format_size(state.limit_bytes)}" if state.limit_bytes else ""
        tiles.append(("Peak host memory", format_size(state.host.peak_total_bytes), of_limit))
    if peaks := {
        uuid: peak
        for uuid, each in state.curves.of(metrics.GPU_USED).items()
        if (peak := each.peak)
    }:
        uuid = max(peaks, key=peaks.__getitem__)
        tiles.append(("Peak GPU memory", format_size(peaks[uuid]), f"on {state.gpus.label(uuid)}"))
    return tiles


def _findings(state: RunState) -> list[dict[str, Any]]:
    return [
        {
            "found": each.found,
            "words": in_hindsight(each.found, state.is_live),
            "tone": ("bad" if is_grave(each) else "warn") if each.found.active else "over",
            "when": format_clock(each.first_alert_s),
            "evidence": wording.evidence(each.found),
        }
        for each in by_urgency(state.findings)
    ]


def page(origin: Origin, state: RunState, stretch: Stretch | None, damage: Damage) -> str:
    hide = redact.Secrets().hide

    def as_text(value: object) -> object:
        """Every value passes through this, and then is escaped."""
        is_text = isinstance(value, str) and not isinstance(value, Markup)
        return hide(printable(str(value).encode(errors="replace").decode())) if is_text else value

    jinja = jinja2.Environment(
        autoescape=True, finalize=as_text, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = (resources.files("gpumon.resources") / "report.html.j2").read_text("utf-8")
    began_unix_s = origin.created_unix_s if 0 < (origin.created_unix_s or 0) < 1e11 else None
    tied = [winner for winner in state.trials.winners() if winner.ties]
    return jinja.from_string(template).render(
        name=origin.name_in(state),
        origin=origin,
        state=state,
        tone=_TONES.get(state.state, "warn"),
        began=began_unix_s and time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(began_unix_s)),
        stretch=stretch and [format_clock(min(edge_s, state.time_s)) for edge_s in stretch],
        warnings=damage.warnings,
        caveat=wording.caveat(state.plan),
        tiles=_tiles(state),
        findings=_findings(state),
        is_judged=any(each.shape != "too early" for each in state.verdicts.values()),
        causes=summaries.causes(state),
        charts=[Markup(chart.svg) for chart in charts(state, stretch)],
        colours=COLOURS,
        steps=wording.step_averages(state.steps) if state.steps else None,
        winners=summaries.winners(state),
        ties=[
            (
                format_kernel(each.trial.candidate.kernel, each.trial.candidate.shape),
                wording.tied_configs(each),
            )
            for each in tied
        ],
        compiled=summaries.compiled(state.trials.compiled),
        parts=summaries.parts(state),
        failures=_failures(state),
        failed=state.trials.failed,
        verdicts=summaries.verdicts(state, of_processes=True, leaks_first=True),
        gpus=summaries.gpus(state),
        events=summaries.events(state, _MAX_ROWS),
        environment=environment(origin, state),
        wording=wording,
        numbers=summaries.NUMBERS,
        max_rows=_MAX_ROWS,
        max_findings=_MAX_FINDINGS,
        max_series=_MAX_SERIES,
    )
