"""The document that ``report --json`` prints."""

from collections.abc import Iterator
from typing import Any

import msgspec

from gpumon.findings.kinds import by_urgency, first_alarm_s, in_words, level_of
from gpumon.protocol import metrics
from gpumon.protocol.inspection import Site
from gpumon.protocol.records import Gpu
from gpumon.runlog.source import Origin
from gpumon.state.causes import Cause
from gpumon.state.findings import Finding
from gpumon.state.parts import Part
from gpumon.state.run import RunState
from gpumon.state.winners import Winner, gb_per_s, tflops
from gpumon.views import caps, endings, search, trials

_MAX_CAUSES = 20
_OBJECTIVE = ("objective", "score", "higher_is_better")
_SITE_FIELDS = ("file", "line", "function", "bytes", "share", "text", "library", "version")
_GPU_FIELDS = (
    "uuid",
    "name",
    "vendor",
    "index",
    "parent",
    "unified",
    "visible",
    "total_bytes",
    "power_limit_w",
    "driver",
    "host",
)


def run_kind(origin: Origin, state: RunState) -> str:
    return state.request.kind if origin.id or state.request.parts else "file"


def winner_row(winner: Winner, device: str | None = None) -> dict[str, Any]:
    """``device`` is the run's, for a winner that names none of its own."""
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
        "timed_by": winner.timed_by,
        "noisy": winner.is_noisy,
        "contended": winner.contended,
        "device_name": winner.device or device,
        "ties": [tie.candidate.config for tie in winner.ties],
        **{name: getattr(trial.outcome, name) for name in _OBJECTIVE if trial.outcome.objective},
    }


def report(origin: Origin, state: RunState) -> dict[str, Any]:
    job, steps = state.request.job, state.steps
    plan, causes = state.plan, state.trials.causes()
    device = state.first_device if plan and not job else None
    return {
        "format": 1,
        "run": {
            "id": origin.id,
            "path": origin.place,
            "name": origin.name_in(state),
            "note": origin.note,
            "kind": run_kind(origin, state),
            "command": (job and job.command) or None,
            "exit_code": state.exit_code,
            "state": state.state,
            "reason": state.status.reason,
            "ending": endings.reported(origin, state),
            "backend_pid": state.began.pid if state.began else None,
            "duration_s": state.time_s,
            "device": plan.device if plan else None,
            "device_name": plan.device_name if plan else None,
            "timing": plan.timing if plan else None,
            "candidates": plan.total if plan and not job else None,
            "reused": state.trials.reused,
            "limits": state.limits.reported(),
            "identity": plan.identity if plan else {},
        },
        "provenance": origin.provenance,
        "host": {
            "limit_bytes": state.limit_bytes,
            "total_bytes": state.host.total_bytes,
            "peak_total_bytes": state.host.peak_total_bytes,
            **dict(_host_figures(state)),
        },
        "caps": [{"name": c.name, "state": c.state, "acted": c.acted} for c in caps.rows(state)],
        "shards": [_part_row(part) for part in state.parts],
        "gpus": [_gpu_row(state, gpu) for gpu in state.gpus.cards.values()],
        "processes": [
            {
                "pid": process.pid,
                "role": process.role,
                "name": process.name,
                "worker": process.number,
                "part": process.part,
                "alive": process.alive,
                "rss_bytes": process.rss_bytes if process.alive else None,
                "peak_rss_bytes": process.peak_rss_bytes,
                "cpu_percent": process.cpu_percent if process.alive else None,
                "gpu_bytes": process.gpu_bytes if process.alive else None,
            }
            for process in state.processes.known.values()
        ],
        "omitted_processes": state.processes.omitted,
        "trials": {"total": state.done, "ok": 0, **state.trials.statuses},
        "search": search.reported(state),
        "best": [winner_row(winner, device) for winner in state.trials.winners()],
        "compiled": trials.compiled_rows(state),
        "steps": {
            "total": steps.count,
            "compiling": steps.compiling,
            "devices": steps.devices,
            **steps.means(),
        },
        "findings": [_finding_row(finding) for finding in by_urgency(state.findings)],
        "verdicts": [
            {"series": state.name_of(source), "metric": metric, **msgspec.structs.asdict(verdict)}
            | _column_peak(state, metric, source)
            for (metric, source), verdict in state.verdicts.items()
        ],
        "causes": {
            "by_left": [_cause_row(cause) for cause in causes.ranked()[:_MAX_CAUSES]],
            "by_peak": [_cause_row(cause) for cause in causes.ranked(by_peak=True)[:_MAX_CAUSES]],
        },
    }


def _column_peak(state: RunState, metric: str, name: str) -> dict[str, float | None]:
    """A column of another tool's log is neither a process nor a GPU, which have their own peaks."""
    peak_bytes = state.curves.get(metrics.RSS, name).peak
    return {"peak_bytes": peak_bytes} if metric == metrics.TRACE else {}


def _host_figures(state: RunState) -> Iterator[tuple[str, float | None]]:
    for metric in metrics.OF_HOST:
        if "latest" in metric.reports:
            yield metric.name, state.host.latest.get(metric.name)
        if "peak" in metric.reports:
            yield f"peak_{metric.name}", state.host.peaks.get(metric.name)


def _part_row(part: Part) -> dict[str, Any]:
    return {
        "shard": part.index,
        "label": part.label,
        "path": part.place,
        "state": part.state,
        "reason": part.reason,
        "host": part.host,
        "backend_pid": part.backend_pid,
        "starts": part.starts,
        "device_name": part.device,
        "done": part.done,
        "failed": part.failed,
        "candidates": part.total,
        "total_bytes": part.total_bytes,
        "peak_total_bytes": part.peak_total_bytes,
        "limit_bytes": part.limit_bytes,
    }


def _gpu_row(state: RunState, gpu: Gpu) -> dict[str, Any]:
    figures = state.gpus.latest.get(gpu.uuid, {})
    bits = figures.get(metrics.GPU_THROTTLE)
    bands = state.curves.allocator(gpu.uuid)
    return {
        **{name: getattr(gpu, name) for name in _GPU_FIELDS},
        "peak_used_bytes": state.curves.get(metrics.GPU_USED, gpu.uuid).peak,
        "peak_job_bytes": state.curves.get(metrics.GPU_JOB, gpu.uuid).peak,
        **{metric.removeprefix("gpu_"): figures.get(metric) for metric in metrics.OF_GPUS},
        "throttle": None if bits is None else metrics.throttle_reasons(int(bits)),
        "allocator_peaks": {metric: series.peak for metric, series in bands.items()} or None,
    }


def _finding_row(finding: Finding) -> dict[str, Any]:
    found, words = finding.found, in_words(finding.found)
    return {
        "kind": found.kind,
        "series": found.series,
        "active": found.active,
        "pid": found.pid,
        "where": {"region": found.region, "sites": [_site_row(site) for site in found.sites]},
        "level": level_of(found),
        "first_alert_s": finding.first_alert_s,
        "alarm_s": first_alarm_s(finding),
        "message": words.message,
        "advice": words.advice,
        "bytes_per_s": found.bytes_per_s,
        "bytes_per_trial": found.bytes_per_trial,
        "limit_in_s": finding.limit_in_s,
        "limit_range_s": finding.limit_range_s,
        "evidence": found.evidence,
        "remedy": found.remedy and msgspec.structs.asdict(found.remedy),
    }


def _site_row(site: Site) -> dict[str, Any]:
    return {name: getattr(site, name) for name in _SITE_FIELDS}


def _cause_row(cause: Cause) -> dict[str, Any]:
    return {
        "kernel": cause.kernel,
        "values": cause.values,
        "trials": cause.trials,
        "left_bytes_per_trial": cause.left_bytes_per_trial,
        "mean_peak_bytes": cause.mean_peak_bytes,
        "peak_bytes": cause.peak_bytes,
        "gpu_left_bytes_per_trial": cause.gpu_left_bytes_per_trial,
        "mean_gpu_peak_bytes": cause.mean_gpu_peak_bytes,
        "gpu_peak_bytes": cause.gpu_peak_bytes,
    }
