"""The HTML report: one file, with no script and nothing to fetch."""

import re
import time
from importlib import resources

import jinja2
from markupsafe import Markup

from gpumon.formats.exports.charts import charts
from gpumon.formats.exports.stretch import Stretch
from gpumon.protocol.events import Trial
from gpumon.runlog.damage import Damage
from gpumon.runlog.source import Origin
from gpumon.state.run import RunState
from gpumon.units import format_clock, format_duration, format_size, printable
from gpumon.views import (
    caps,
    colours,
    endings,
    gpus,
    history,
    inspections,
    memory,
    parts,
    trials,
    winners,
    wording,
)
from gpumon.views.columns import Grid
from gpumon.views.environment import environment

_MAX_ROWS = 200
_MAX_FINDINGS = 30
_MAX_SERIES = 24
_MAX_TEXT = 6000
_TONES = {"running": "good", "finished": "good", "failed": "bad", "died": "bad"}


def _failures(state: RunState) -> list[Grid[trials.NumberedTrial]]:
    """A table for each kind: the trials whose errors differ only in their numbers."""
    kinds: dict[tuple[str, str], list[trials.NumberedTrial]] = {}
    for number, trial in state.trials.failures:
        key = (trial.outcome.status, re.sub(r"\d+", "0", wording.first_line(trial)))
        kinds.setdefault(key, []).append((number, trial))
    return [
        Grid(trials.WHICH + [trials.ERROR] * (len(set(map(trials.ERROR.text, rows))) > 1), rows)
        for rows in sorted(kinds.values(), key=len, reverse=True)
    ]


def _details(trial: Trial) -> str:
    outcome = trial.outcome
    error = outcome.error if outcome.error != wording.first_line(trial) else None
    texts = (error, outcome.stack, outcome.stderr)
    return "\n\n".join(text.strip("\n")[-_MAX_TEXT:] for text in texts if text)


def _tiles(state: RunState) -> list[tuple[str, str, str]]:
    """Each has a heading, a figure and a remark."""
    tiles = [("Run time", format_duration(state.time_s), wording.outlook(state))]
    if state.done:
        tiles.append(("Trials", f"{state.done:,}", wording.count_statuses(state)))
    if state.steps:
        tiles.append(("Steps", f"{len(state.steps):,}", ""))
    if state.host.peak_total_bytes:
        remark = memory.beside_peak(state).lstrip(", ")
        tiles.append(("Peak host memory", format_size(state.host.peak_total_bytes), remark))
    if peaks := memory.gpu_peaks(state):
        uuid = max(peaks, key=peaks.__getitem__)
        tiles.append(("Peak GPU memory", format_size(peaks[uuid]), f"on {state.gpus.label(uuid)}"))
    return tiles


def page(origin: Origin, state: RunState, stretch: Stretch | None, damage: Damage) -> str:
    def as_text(value: object) -> object:
        """Every value passes through this, and then is escaped."""
        is_text = isinstance(value, str) and not isinstance(value, Markup)
        return printable(str(value).encode(errors="replace").decode()) if is_text else value

    jinja = jinja2.Environment(
        autoescape=True, finalize=as_text, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = (resources.files("gpumon.resources") / "report.html.j2").read_text("utf-8")
    began_unix_s = origin.created_unix_s if 0 < (origin.created_unix_s or 0) < 1e11 else None
    return jinja.from_string(template).render(
        name=origin.name_in(state),
        origin=origin,
        state=state,
        standing=endings.standing(state),
        reason=endings.reason(state),
        tone=_TONES.get(endings.standing(state), "warn"),
        caps=caps.table(state),
        began=began_unix_s and time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(began_unix_s)),
        stretch=stretch and [format_clock(min(edge_s, state.time_s)) for edge_s in stretch],
        warnings=damage.warnings,
        caveat=wording.caveat(state.plan),
        steps=wording.step_averages(state.steps) if state.steps else None,
        tiles=_tiles(state),
        findings=history.findings(state, state.is_live),
        is_judged=memory.is_judged(state),
        inspections=inspections,
        grid=Grid,
        causes=memory.worst_causes(state),
        charts=[Markup(chart.svg) for chart in charts(state, stretch)],
        colours=colours,
        winners=winners.report(origin, state),
        of_trials="" if stretch else winners.remarks(origin, state),
        ties=winners.ties(state),
        compiled=trials.compiled(state),
        parts=Grid(parts.COLUMNS, state.parts),
        parts_title=parts.title(state),
        failures=_failures(state),
        details=_details,
        verdicts=memory.verdicts(state, of_processes=True, leaks_first=True),
        gpus=gpus.report(state),
        events=history.last_events(state, _MAX_ROWS),
        environment=environment(origin, state),
        wording=wording,
        max_rows=_MAX_ROWS,
        max_findings=_MAX_FINDINGS,
        max_series=_MAX_SERIES,
    )
