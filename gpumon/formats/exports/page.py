"""The HTML report: one file, with no script and nothing to fetch."""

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
from gpumon.units import format_clock, printable
from gpumon.views import (
    colours,
    endings,
    gpus,
    history,
    inspections,
    memory,
    parts,
    summary,
    trials,
    winners,
    wording,
)
from gpumon.views.columns import Grid
from gpumon.views.environment import environment

_MAX_ROWS = 200
_MAX_SERIES = 24
_MAX_TEXT = 6000
_TONES = {"running": "good", "finished": "good", "failed": "bad", "died": "bad"}


def _details(trial: Trial) -> str:
    outcome = trial.outcome
    error = outcome.error if outcome.error != wording.first_line(trial) else None
    texts = (error, outcome.stack, outcome.stderr)
    return "\n\n".join(text.strip("\n")[-_MAX_TEXT:] for text in texts if text)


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
    sections = summary.sections(origin, state)
    if stretch and not state.done:  # the rest of the run may have trials
        sections = [each for each in sections if each.question != "winners"]
    is_troubled = state.is_live and history.pressing(state, is_live=True)
    return jinja.from_string(template).render(
        name=origin.name_in(state),
        origin=origin,
        state=state,
        standing=endings.standing(state),
        tone="warn" if is_troubled else _TONES.get(endings.standing(state), "warn"),
        began=began_unix_s and time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(began_unix_s)),
        stretch=stretch and [format_clock(min(edge_s, state.time_s)) for edge_s in stretch],
        warnings=damage.warnings,
        steps=wording.step_averages(state.steps) if state.steps else None,
        tiles=summary.tiles(state),
        sections=sections,
        inspections=inspections,
        grid=Grid,
        causes=memory.worst_causes(state),
        charts=[Markup(chart.svg) for chart in charts(state, stretch)],
        colours=colours,
        a_few=winners.a_few,
        ties=winners.ties(origin, state),
        compiled=trials.compiled(state),
        parts=Grid(parts.COLUMNS, state.parts),
        parts_title=parts.title(state),
        failed=Grid(trials.FAILED, state.trials.failures),
        examples={group.number: group.first for group in state.trials.tallies.groups},
        findings=history.findings(state, state.is_live),
        details=_details,
        verdicts=memory.verdicts(state, of_processes=True, leaks_first=True),
        gpus=gpus.report(state),
        events=history.last_events(state, _MAX_ROWS),
        environment=environment(origin, state),
        wording=wording,
        max_rows=_MAX_ROWS,
        max_series=_MAX_SERIES,
    )
