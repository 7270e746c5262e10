"""What to change for the next run, and the command that starts it so."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from gpumon import redact
from gpumon.findings.kinds import by_urgency, kind_of, level_of, matters
from gpumon.protocol.events import Found
from gpumon.protocol.limits import CAPS, DEFAULT_TIMEOUT_S, LIMITS, Limits, Size, limits_of
from gpumon.protocol.records import Remedy
from gpumon.runlog.source import Origin
from gpumon.state.run import RunState
from gpumon.units import printable, typed_size
from gpumon.views import endings
from gpumon.views.portable_winners import is_recorded

Options = dict[str, Any]
"""By name: a value, a list for one that is repeated, True for a flag, or None to leave it out."""
_RESTARTS = 3
_SETTING = re.compile(r"\$(?!SLURM_|(LOCAL_)?RANK|WORLD_SIZE)[A-Z]\w*", re.ASCII)
_CUT_SHORT = 400
"""A value or a command of this many characters may have been longer."""


class Adjustment(NamedTuple):
    options: Options
    purpose: str


def words(options: Options) -> list[str]:
    return [
        word
        for name, given in options.items()
        for value in (given if isinstance(given, list) else [given])
        if value is not None and value is not False
        for word in ([name] if value is True else [name, str(value)])
    ]


def _typed(name: str, value: Any) -> str:
    if isinstance(value, Size):
        return typed_size(value.bytes) if value.bytes else LIMITS[name].format(value)
    return typed_size(value) if name.endswith("_bytes") else f"{value:.15g}"


def _limit_options(limits: Limits, state: RunState) -> Options:
    job = state.request.job
    usual = Limits(timeout_s=None if job and not job.tune else DEFAULT_TIMEOUT_S)
    options: Options = {}
    for name, limit in limits_of("wrapped" if job else "sweep").items():
        if (value := getattr(limits, name)) == getattr(usual, name):
            continue
        if isinstance(value, bool):
            options[limit.option if value else f"--no{limit.option[1:]}"] = True
        else:
            options[limit.option] = "none" if value is None else _typed(name, value)
    return options


def _remedy(found: Found) -> Remedy | None:
    """An attached job's finding offers none, since it takes a new start."""
    if found.facts.get("cure") != "wrap":
        return found.remedy
    is_in_workers = found.setup.has_workers and found.facts.get("place") != "parent"
    cap_bytes = found.facts.get("cap_bytes") if is_in_workers else None
    return Remedy(max_rss_bytes=cap_bytes) if cap_bytes else Remedy(restart_job=True)


def _can_skip(state: RunState) -> bool:
    return not all(map(is_recorded, state.trials.winners()))


def _cures(found: Found, remedy: Remedy, state: RunState) -> Iterator[Adjustment]:
    if remedy.max_gpu_bytes:
        cap = {"--max-gpu-memory": typed_size(remedy.max_gpu_bytes)}
        yield Adjustment(cap, "replaces a worker before its leak fills the GPU")
    elif remedy.max_rss_bytes:
        workers = None if remedy.workers == state.limits.workers else remedy.workers
        options = {"--workers": workers, "--max-rss": typed_size(remedy.max_rss_bytes)}
        yield Adjustment(options, "replaces a worker before its leak fills the host")
    elif remedy.restart_job:
        # With no finished candidates to skip, a restart loses all that the job has done.
        if _can_skip(state) and "gpu" not in found.evidence and not state.is_live:
            purpose = "restarts the job before memory runs out, and skips finished candidates"
            yield Adjustment({"--max-total": "80%", "--restarts": _RESTARTS}, purpose)
    elif remedy.restart and kind_of(found).is_chronic and state.done:
        tasks = max(1, state.done // (state.limits.workers or 1) // 4)
        yield Adjustment({"--max-tasks": int(float(f"{tasks:.1g}"))}, "replaces workers in time")


def _time_limit(stall: Found, state: RunState) -> Iterator[Adjustment]:
    facts = stall.facts
    needs_restart = facts.get("is_job") and not facts.get("has_restart")
    if "candidate" in stall.evidence and not (needs_restart and state.is_live):
        timeout_s = round(max(DEFAULT_TIMEOUT_S, 20 * (facts.get("usual_s") or 0)))
        options = {
            "--timeout": not state.limits.timeout_s and timeout_s,
            "--restarts": needs_restart and _RESTARTS,
        }
        yield Adjustment(options, "gives up on a candidate that hangs, and goes on")


def _wanted(state: RunState) -> Iterator[Adjustment]:
    job, ending = state.request.job, endings.ending_of(state)
    ranked = by_urgency(state.findings)
    holding = [each.found for each in ranked if matters(each, state.time_s, state.is_live)]
    for found in holding:
        if remedy := _remedy(found):
            yield from _cures(found, remedy, state)
        if found.kind == "stall" and level_of(found) == "alarm":
            yield from _time_limit(found, state)
    if job is None or ending is None:
        return
    if any(found.kind == "leak" and not found.sites for found in holding):
        yield Adjustment({"--inspect": "auto"}, "traces the job for some seconds, to find the line")
    if ending.in_flight and ending.cause in ("signal", "oom_kill") and state.exit_code:
        yield Adjustment(
            {"--restarts": _RESTARTS}, "goes on without a candidate that kills the job"
        )


def changes(state: RunState) -> list[Adjustment]:
    """Each option is suggested once, and none that the run had but the count of workers."""
    given, found = _options(state, state.limits), []
    given = {name: each for name, each in given.items() if name != "--workers" and each != "none"}
    for options, purpose in _wanted(state):
        new = {name: value for name, value in options.items() if value and not given.get(name)}
        if new.keys() - {"--workers"}:
            given |= new
            found.append(Adjustment(new, purpose))
    caps = [LIMITS[name].option for name in CAPS.values()]
    at_first = _limit_options(state.request.limits, state)
    late = {n: v for n, v in _limit_options(state.limits, state).items() if at_first.get(n) != v}
    if (late := {name: late[name] for name in caps if name in late}) and not state.is_live:
        found.append(Adjustment(late, "was set only while this run was going"))
    return found


def _options(state: RunState, limits: Limits) -> Options:
    request, job = state.request, state.request.job
    options: Options = {}
    if job is None:
        options["--device"] = None if request.device == "auto" else request.device
        options |= {"--target": request.target, "--reuse": request.reuse}
    else:
        space = [f"{name}={','.join(map(str, each))}" for name, each in (job.space or {}).items()]
        options |= {"--tune": job.tune, "--kernel": job.kernel, "--space": space}
        options |= {"--winners": job.winners, "--restarts": job.restarts or None}
        is_limited = job.on_limit != "alert" and limits.max_total_bytes
        options["--on-limit"] = job.on_limit if is_limited else None
    return options | {
        "--search": request.search,
        "--warm-start": [*request.warm_start],
        "--trials": request.trials,
        "--budget": request.budget_s and f"{request.budget_s:.15g}",
        "--seed": request.seed,
        "--interval": None if request.interval_s == 1 else f"{request.interval_s:g}",
        "--inspect": request.inspect,
        **_limit_options(limits, state),
    }


def _in_its_place(origin: Origin, state: RunState, command: list[str]) -> str:
    """With the folder and the variables that the run had. Empty if it cannot be given whole."""
    settings = [
        f"{name[1:]}={shlex.quote(value)}"
        for name, value in origin.provenance.items()
        if _SETTING.fullmatch(name) and len(value) < _CUT_SHORT and redact.HIDDEN not in value
        if f"{name[1:]}={value}" not in command
    ]
    line = " ".join([*settings, shlex.join(command)])
    if state.request.kind != "attached" and state.request.cwd:
        line = f"cd {shlex.quote(state.request.cwd)} && {line}"
    return "" if redact.HIDDEN in line or printable(line) != line else line


def job_command(origin: Origin, state: RunState, options: Options) -> str:
    """The same job under ``gpumon run``, with just these options."""
    job = state.request.job
    if job and (job.is_whole or 0 < len(job.command) < _CUT_SHORT) and not state.request.parts:
        with contextlib.suppress(ValueError):
            command = ["gpumon", "run", *words(options), "--", *shlex.split(job.command)]
            return _in_its_place(origin, state, command)
    return ""


def command(origin: Origin, state: RunState, made: list[Adjustment]) -> str:
    """Empty for shards and ranks, which a launcher started, and where a secret was hidden."""
    request = state.request
    options = _options(state, request.limits)
    for change in made:
        options |= change.options
    if request.job or request.parts:
        return job_command(origin, state, options)
    typed = origin.provenance.get("command")
    python = request.python if typed is None or "--python" in typed else None
    spec = PurePosixPath(request.spec or "")
    is_beside = spec.suffix and str(spec.parent) == request.cwd and not spec.name.startswith("-")
    named = filter(None, [spec.name if is_beside else request.spec])
    given = words({"--python": python or None} | options)
    return _in_its_place(origin, state, ["gpumon", "tune", *named, *given])
