"""The document that ``report --json`` prints."""

import math
from typing import Any

import msgspec

from gpumon.analysis.state import RunState
from gpumon.analysis.winners import Winner, gb_per_s, tflops
from gpumon.runlog.folder import RunFolder


def winner_row(winner: Winner) -> dict[str, Any]:
    trial = winner.trial
    return {
        "kernel": trial.candidate.kernel,
        "shape": trial.candidate.shape,
        "config": trial.candidate.config,
        "time_ms": winner.time_ms,
        "spread_ms": winner.spread_ms,
        "timing": trial.timing,
        "tflops": tflops(trial, winner.time_ms),
        "gb_per_s": gb_per_s(trial, winner.time_ms),
        "reference_ms": winner.reference_ms,
        "speedup": winner.speedup,
        "checked": trial.outcome.checked,
        "retimed": winner.retimed,
        "ties": [tie.candidate.config for tie in winner.ties],
    }


def report(folder: RunFolder, state: RunState) -> dict[str, Any]:
    plan = state.plan
    return {
        "format": 1,
        "run": {
            "id": folder.meta.id,
            "path": str(folder.path),
            "name": plan.name if plan else folder.name,
            "state": state.state,
            "reason": state.status.reason,
            "backend_pid": state.began.pid if state.began else None,
            "duration_s": state.time_s,
            "device": plan.device if plan else None,
            "device_name": plan.device_name if plan else None,
            "timing": plan.timing if plan else None,
            "candidates": plan.total if plan else None,
            "limits": _limits(state),
            "identity": plan.identity if plan else {},
        },
        "gpus": [
            {
                "uuid": gpu.uuid,
                "name": gpu.name,
                "total_bytes": gpu.total_bytes,
                "peak_used_bytes": _peak_used_bytes(state, gpu.uuid),
            }
            for gpu in state.gpus.values()
        ],
        "processes": [
            {
                "pid": process.pid,
                "role": process.role,
                "name": process.name,
                "worker": process.number,
                "alive": process.alive,
                "rss_bytes": process.rss_bytes if process.alive else None,
                "peak_rss_bytes": process.peak_rss_bytes,
            }
            for process in state.processes.values()
        ],
        "trials": {"total": len(state.trials), "ok": 0, **state.statuses},
        "best": [winner_row(winner) for winner in state.winners()],
        "findings": [],
    }


def _limits(state: RunState) -> dict[str, Any]:
    limits = msgspec.structs.asdict(state.limits)
    gpu = limits.pop("max_gpu_memory")
    return {**limits, "max_gpu_bytes": gpu and gpu.bytes, "max_gpu_share": gpu and gpu.share}


def _peak_used_bytes(state: RunState, uuid: str) -> int | None:
    series = state.gpu_memory.get(uuid)
    known = (int(value) for value in (series.values if series else ()) if not math.isnan(value))
    return max(known, default=None)
