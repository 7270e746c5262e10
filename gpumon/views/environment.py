"""All that is known of how and where a run was made, as labelled lines of text."""

from collections import Counter

from gpumon.runlog.source import Origin
from gpumon.state.run import RunState
from gpumon.units import format_duration, format_size
from gpumon.views import wording


def environment(origin: Origin, state: RunState) -> dict[str, str]:
    """What was noted at the start, and what the run found out. Variables come last."""
    job, plan, began, limits = state.request.job, state.plan, state.began, state.limits
    cards = [gpu for gpu in state.gpus.values() if gpu.parent is None]
    models = Counter(
        gpu.name + (f" ({format_size(gpu.total_bytes)})" if gpu.total_bytes else "")
        for gpu in cards
    )
    drivers = {gpu.driver for gpu in cards if gpu.driver}
    chosen = {
        "--workers": limits.workers,
        "--max-tasks": limits.max_tasks,
        "--max-rss": limits.max_rss_bytes and format_size(limits.max_rss_bytes),
        "--max-gpu-memory": limits.max_gpu_memory and wording.size(limits.max_gpu_memory),
        "--max-total": limits.max_total_bytes and format_size(limits.max_total_bytes),
        "--timeout": not job and limits.timeout_s and format_duration(limits.timeout_s),
    }
    found = {
        "job": job.command if job else "",
        "spec": state.request.spec or "",
        "host": began.host if began else "",
        "memory": format_size(began.memory_bytes) if began and began.memory_bytes else "",
        "device": plan.device_name if plan and not job else "",
        "GPUs": ", ".join(f"{count} × {model}" for model, count in models.items()),
        "GPU driver": ", ".join(sorted(drivers)),
        "limits": ", ".join(f"{option} {value}" for option, value in chosen.items() if value),
        **(plan.identity if plan else {}),
    }
    facts = origin.provenance | {k: v for k, v in found.items() if v and k not in origin.provenance}
    return dict(sorted(facts.items(), key=lambda fact: fact[0].startswith("$")))
