"""Python text for users to paste or run. A run's values go into it only as literals."""

import ast
import contextlib
import pprint
from pathlib import Path

import gpumon
from gpumon.probe.site._gpumon_probe.winners import OPTIONS
from gpumon.protocol.events import Planned, Trial
from gpumon.protocol.records import Request
from gpumon.runlog.source import Origin
from gpumon.state.run import RunState
from gpumon.units import format_kernel, format_ms, format_values, printable
from gpumon.views.portable_winners import Json, portable

_DATA = (ast.Tuple, ast.Constant, ast.Name, ast.Attribute, ast.UnaryOp, ast.USub, ast.Load)
_HINT = "`gpumon export -o winners.py` keeps it"


def _comment(text: str) -> str:
    return "# " + " ".join(printable(text).split())


def _name_or_literal(text: str | None) -> str | None:
    """Never a call, whatever a run holds."""
    with contextlib.suppress(SyntaxError, ValueError, MemoryError, RecursionError):
        tree = ast.parse(text or "", mode="eval").body
        return ast.unparse(tree) if all(isinstance(n, _DATA) for n in ast.walk(tree)) else None
    return None


def _triton_config(winner: Json, launch: Json) -> str:
    """With a comment. It is only the comment if the config cannot be written whole."""
    config, as_python = dict(launch.get("config") or winner["config"]), winner["as_python"]
    config |= {"pre_hook": None} if "pre_hook" in launch else {}
    texts = {
        n: _name_or_literal(as_python[n]) if n in as_python else repr(v) for n, v in config.items()
    }
    note = format_kernel(winner["kernel"], winner["shape"])
    note += f" on {winner['device_name']}" if winner["device_name"] else ""
    time = "" if winner["time_ms"] is None else f"{format_ms(winner['time_ms'])}, "
    note += f": {time}{winner['verdict']}"
    if nameless := [name for name, text in texts.items() if text is None]:
        values = format_values(winner["config"])
        return _comment(f"{note}: {values}. Its {nameless[0]} has no name to write here; {_HINT}")
    options = [f"{name}={texts.pop(name)}" for name in (*OPTIONS, "pre_hook") if name in texts]
    values = ", ".join(f"{name!r}: {text}" for name, text in texts.items())
    return f"triton.Config({', '.join([f'{{{values}}}', *options])}),  {_comment(note)}"


def triton_configs(origin: Origin, state: RunState) -> str:
    lines = []
    for winner in portable(origin, state):
        for name, launch in winner["launches"].items():
            lines += [_comment(f"For {name}:")] if len(winner["launches"]) > 1 else []
            lines.append(_triton_config(winner, launch))
        if not winner["launches"]:
            where, values = (
                format_kernel(winner["kernel"], winner["shape"]),
                format_values(winner["config"]),
            )
            lines.append(_comment(f"{where}: not a config of Triton's autotuner: {values}"))
    return "\n".join(lines)


def reproducer(request: Request, plan: Planned, trial: Trial) -> str:
    """A script that runs this one candidate in its own process, where a debugger can follow."""
    candidate, outcome = trial.candidate, trial.outcome
    arguments = {
        "kernel": candidate.kernel,
        "shape": candidate.shape,
        "config": candidate.config,
        **({"target": request.target} if request.target else {"device": plan.device}),
    }
    listed = "".join(
        f"            {name}={pprint.pformat(value, width=10**6, sort_dicts=False)},\n"
        for name, value in arguments.items()
    )
    result = f"{outcome.status}: {outcome.error}" if outcome.error else outcome.status
    gpu = f" ({trial.gpu})" if trial.gpu else ""
    return f"""\
# Runs one candidate of a gpumon sweep, and nothing else.
{_comment(f"On {plan.device_name}{gpu} it ended as {result}"[:300])}
{_comment(f"Run it with {request.python}, in {request.cwd}")}
import importlib.util
import sys

if importlib.util.find_spec("gpumon") is None:  # a worker's Python need not have it installed
    sys.path.append({str(Path(gpumon.__file__).parent.parent)!r})
from gpumon.reproduce import reproduce

if __name__ == "__main__":
    sys.exit(
        reproduce(
            {plan.spec!r},
{listed}\
        )
    )
"""
