"""States as format 2 packed them: in overviews, in segments' curves, and from older hosts.

They are rearranged into today's parts, since a week would take minutes to replay.
"""

from typing import Any

import msgspec
from msgspec import Raw

from gpumon.protocol import metrics
from gpumon.protocol.events import Step
from gpumon.state.curves import Closeup, Curves
from gpumon.state.run import RunState
from gpumon.state.steps import Steps

VERSION = 1
_Fields = dict[str, Raw]
_METRICS = {"host": metrics.RSS, "gpus": metrics.GPU_USED, "job": metrics.GPU_JOB}
_KEPT = (
    *("request", "time_s", "status", "began", "plan", "first_device", "first_model", "done"),
    *("clock", "exit_code", "parts", "verdicts", "segment_began"),
)
_OF_TRIALS = ("statuses", "failures", "compiled_count", "kernels", "best_so_far")


def upgraded(content: bytes, kind: type) -> object:
    """JSON of the old shape, as what encodes to today's. Raises ValueError if it is damaged."""
    try:
        fields: dict[str, Any] = msgspec.json.decode(content, type=_Fields)
        if kind is RunState:
            return _state(fields)
        if issubclass(kind, Curves):
            fields["series"] = _series(_read(fields["series"], dict[str, _Fields]))
        if kind is not Closeup:
            for name in {"state", "outset"} & fields.keys() & kind.__annotations__.keys():
                fields[name] = _state(_read(fields[name], _Fields))
    except (KeyError, TypeError) as error:
        raise ValueError(f"it lacks {error}") from None
    return fields


def _read(raw: Raw, kind: Any = Any) -> Any:
    return msgspec.json.decode(raw, type=kind)


def _series(groups: dict[str, _Fields]) -> dict[str, _Fields]:
    series = {metric: groups.pop(group, {}) for group, metric in _METRICS.items()}
    for group, by_metric in groups.items():
        for metric, curve in by_metric.items():
            series.setdefault(metric, {})[group.removeprefix("bands of ")] = curve
    return series


def _state(old: _Fields) -> dict[str, Any]:
    def value(name: str, kind: Any = Any) -> Any:
        return _read(old[name], kind)

    steps = Steps()
    for step in value("steps", list[Step]):
        steps.apply(step)
    names = {"host": "host", "gpus": "gpu_memory", "job": "job_gpu_memory"}
    groups = {group: value(name, _Fields) for group, name in names.items()}
    groups |= {f"bands of {key}": each for key, each in value("bands", dict[str, _Fields]).items()}
    done, began, swap_bytes = value("done", int), value("began"), value("peak_swap_bytes")
    limits = {"limits": old["limits"], "allowed_workers": old["allowed_workers"]}
    return {name: old[name] for name in _KEPT if name in old} | {
        "starts": _read(old.get("starts", Raw(b"[]"))) or [began] * bool(began),
        "changed_limits": {"time_s": 0, **limits},
        "rss_caps": old["caps"],
        "processes": {"known": old["processes"]},
        "host": {
            "total_bytes": old["total_bytes"],
            "peak_total_bytes": old["peak_total_bytes"],
            "latest": value("host_figures") | {metrics.SWAP: old["job_swap_bytes"]},
            "peaks": {} if swap_bytes is None else {metrics.SWAP: swap_bytes},
        },
        "gpus": {"cards": old["gpus"], "found": old["gpus_found"], "latest": old["gpu_figures"]},
        "trials": {name: old[name] for name in (*_OF_TRIALS, "counted_causes")}
        | {
            "latest": old["trials"],
            "starts_s": old["trial_starts_s"],
            "forgotten": done - len(value("trials", list[Raw])),
            "groups": list(value("groups", _Fields).items()),
            "uncounted": done - value("causes_counted", int),
        },
        "curves": {name: old[name] for name in ("dots", "bucket_s", "thinned_until_s")}
        | {"series": _series(groups)},
        "steps": steps,
        "log": {name: old[name] for name in ("notices", "outputs", "output_count")}
        | {"notice_count": len(value("notices", list[Raw]))},
        "findings": [((e["found"]["kind"], e["found"]["series"]), e) for e in value("findings")],
    }
