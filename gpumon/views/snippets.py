"""Python text for users to paste or run. A run's values go into it only as literals."""

import pprint
from pathlib import Path

import gpumon
from gpumon.protocol.events import Planned, Trial
from gpumon.protocol.records import Request
from gpumon.runlog.source import Origin
from gpumon.state.run import RunState
from gpumon.units import format_kernel, format_ms, printable
from gpumon.views.winners import may_improve, standing

_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")


def _comment(text: str) -> str:
    return "# " + " ".join(printable(text).split())


def triton_configs(origin: Origin, state: RunState) -> str:
    lines = []
    for winner in state.trials.winners():
        candidate = winner.trial.candidate
        config = dict(candidate.config)
        options = [f"{name}={config.pop(name)!r}" for name in _LAUNCH_OPTIONS if name in config]
        note = format_kernel(candidate.kernel, candidate.shape)
        note += f" on {winner.device}" if winner.device else ""
        note += f": {format_ms(winner.time_ms)}, {standing(winner, may_improve(origin, state))}"
        lines.append(f"triton.Config({', '.join([repr(config), *options])}),  {_comment(note)}")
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
