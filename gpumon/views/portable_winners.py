"""Winners as plain data, in the form that the exported module and ``run --winners`` read."""

import ast
import contextlib
import re
from typing import Any

from gpumon.probe.site._gpumon_probe.winners import INTERPRETER, OPTIONS, plain
from gpumon.protocol.records import TimedLaunch
from gpumon.runlog.source import Origin
from gpumon.state.run import RunState
from gpumon.state.winners import Group, Winner
from gpumon.views import winners

Json = dict[str, Any]

_TRITON_DTYPE = re.compile(r"(?:fp|bf)(?:16|32|64|8e\d\w*)|u?int(?:1|8|16|32|64)")
_OBJECT = re.compile(r"<(?:function |class |[\w.]+ object).*>|\w+Function\(.*\)")
_OF_OTHER_TUNERS = {"choice", "block_sizes"}  # Inductor's and Helion's have num_warps too
_INDUCTORS_KERNEL = re.compile(r"triton_(?:poi|red|per|tem|for|spl|unk)_")


def device_of(state: RunState, winner: Winner) -> str | None:
    """The model of GPU that it was timed on, if that is known."""
    trial, card = winner.trial, state.gpus.cards.get(winner.trial.gpu or "")
    if trial.timing == "interpreted":
        return INTERPRETER
    named = [each.device_name for each in trial.outcome.launches or ()]
    is_on_gpu = state.plan and state.plan.device in ("cuda", "target")
    named += [winner.device, state.first_device if is_on_gpu else None, card.name if card else None]
    return next(filter(None, named), None)


def is_recorded(winner: Winner) -> bool:
    """Whether a job's own loop gave it to ``gpumon.record``. Such a loop is run in any case."""
    return any(not each.code for each in winner.trial.outcome.launches or ())


def is_tritons(winner: Winner) -> bool:
    kernel, config = winner.trial.candidate.kernel, winner.trial.candidate.config
    is_others = _OF_OTHER_TUNERS & config.keys() or _INDUCTORS_KERNEL.match(kernel)
    has_source = any(each.code for each in winner.trial.outcome.launches or ())
    return has_source or ("num_warps" in config and not is_others)


def portable(origin: Origin, state: RunState) -> list[Json]:
    """Each winner's ``launches`` are those of Triton functions, by name. Other tuners have none."""
    rows = winners.rows(origin, state, is_sorted=False)
    return [_entry(state, row, row.winner) for row in rows if row.winner]


def _entry(state: RunState, row: winners.Best, winner: Winner) -> Json:
    candidate, launches = winner.trial.candidate, winner.trial.outcome.launches or []
    shape, config = dict(candidate.shape), candidate.config
    if isinstance(key := shape.get("key"), str) and not launches:  # from Triton's log
        shape["key"] = _literal(f"[{key}]") or key
    as_python = {n: text for each in launches for n, text in (each.as_python or {}).items()}
    for name, value in config.items():
        if not any(each.code and name in (each.arguments or config) for each in launches):
            as_python |= _guessed(name, value)
    is_spec = state.request.job is None
    if not launches and (is_spec or is_tritons(winner)):
        launches = [TimedLaunch(candidate.kernel)]
    return {
        "kernel": candidate.kernel,
        "shape": shape,
        "config": config,
        "time_ms": winner.time_ms,
        "verdict": row.verdict,
        "device_name": device_of(state, winner),
        "as_python": as_python,
        "launches": {each.function: _launch(row.group, config, each) for each in launches},
    }


def _literal(text: str) -> Any:
    with contextlib.suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        value = ast.literal_eval(text)
        is_plain = all(isinstance(each, int | float | str | None) for each in value)
        return plain(value) if is_plain else None
    return None


def _guessed(name: str, value: Any) -> Json:
    """A log, or an earlier release, kept only the text of a value."""
    if not isinstance(value, str):
        return {name: repr(tuple(value))} if isinstance(value, list) else {}
    if _TRITON_DTYPE.fullmatch(value):
        return {name: f"triton.language.{value.replace('fp', 'float').replace('bf', 'bfloat')}"}
    if re.fullmatch(r"torch\.\w+", value) or (value.startswith("(") and _literal(value)):
        return {name: value}
    return {name: None} if _OBJECT.fullmatch(value) else {}


def _launch(group: Group, config: Json, launch: TimedLaunch) -> Json:
    kept: Json = {"code": launch.code, "pre_hook": launch.pre_hook}
    if (arguments := launch.arguments) is None:
        sizes = [int(each) for each in re.findall(r"\d{1,18}", str(group.shape.get("grid", "")))]
        kept["grid"] = [*sizes, 1, 1][:3] if sizes else None
    else:  # a spec's shape and config have names of its own choosing
        names = (
            *(_parameter(group, launch, name) for name in config),
            *(launch.tuned or ()),
            *OPTIONS,
        )
        kept["config"] = {name: arguments[name] for name in names if name in arguments}
        kept |= {"arguments": arguments, "grid": launch.grid}
    return {name: value for name, value in kept.items() if value is not None}


def _parameter(group: Group, launch: TimedLaunch, name: str) -> str:
    """The kernel's argument that a spec passed this value of its configs as."""
    tried = [
        (trial.candidate.config.get(name), each.arguments or {})
        for trial in group.fastest
        for each in trial.outcome.launches or ()
        if each.function == launch.function
    ]
    does_vary = any(value != tried[0][0] for value, _ in tried)
    alike = [n for n in launch.arguments or () if all(a.get(n) == value for value, a in tried)]
    alike = [n for n in alike if n.lower() == name.lower()] or alike * does_vary
    return alike[0] if len(alike) == 1 and name not in (launch.arguments or ()) else name
