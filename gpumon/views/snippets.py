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
_HINT = "Use `gpumon export -o winners.py`"


def _comment(text: str) -> str:
    return "# " + " ".join(printable(text).split())


def _name_or_literal(text: str | None) -> str | None:
    """Never a call, whatever a run holds."""
    with contextlib.suppress(SyntaxError, ValueError, MemoryError, RecursionError):
        tree = ast.parse(text or "", mode="eval").body
        return ast.unparse(tree) if all(isinstance(n, _DATA) for n in ast.walk(tree)) else None
    return None


def _triton_config(winner: Json, launch: Json | None) -> str:
    """A comment, if the config cannot be written whole."""
    if launch is None:
        return _comment(f"No config of Triton's autotuner: {format_values(winner['config'])}")
    config, as_python = dict((winner | launch)["config"]), winner["as_python"]
    config |= {"pre_hook": None} if "pre_hook" in launch else {}
    texts = {name: repr(value) for name, value in config.items()}
    for name in sorted(texts.keys() & as_python.keys()):
        if not (text := _name_or_literal(as_python[name])):
            return _comment(f"{format_values(winner['config'])}: its {name} has no name. {_HINT}")
        texts[name] = text
    options = [f"{name}={texts.pop(name)}" for name in (*OPTIONS, "pre_hook") if name in texts]
    values = ", ".join(f"{name!r}: {text}" for name, text in texts.items())
    return f"triton.Config({', '.join([f'{{{values}}}', *options])}),"


def triton_configs(origin: Origin, state: RunState) -> str:
    lines = []
    for winner in portable(origin, state):
        note = format_kernel(winner["kernel"], winner["shape"])
        note += f" on {winner['device_name']}" if winner["device_name"] else ""
        time = "" if winner["time_ms"] is None else f"{format_ms(winner['time_ms'])}, "
        note = _comment(f"{note}: {time}{winner['verdict']}")
        for name, launch in winner["launches"].items() or [("", None)]:
            lines += [_comment(f"For {name}:")] if len(winner["launches"]) > 1 else []
            lines.append(f"{_triton_config(winner, launch)}  {note}")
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
