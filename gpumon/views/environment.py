"""All that is known of how and where a run was made, as labelled lines of text."""

from collections import Counter

from gpumon.runlog.source import Origin
from gpumon.state.run import RunState
from gpumon.units import format_size


def environment(origin: Origin, state: RunState) -> dict[str, str]:
    """What was noted at the start, and what the run found out. Variables come last."""
    job, plan, began = state.request.job, state.plan, state.began
    cards = [gpu for gpu in state.gpus.cards.values() if gpu.parent is None]
    models = Counter(
        gpu.name + (f" ({format_size(gpu.total_bytes)})" if gpu.total_bytes else "")
        for gpu in cards
    )
    drivers = {gpu.driver for gpu in cards if gpu.driver}
    found = {
        "job": job.command if job else "",
        "spec": state.request.spec or "",
        "host": began.host if began else "",
        "memory": format_size(began.memory_bytes) if began and began.memory_bytes else "",
        "device": plan.device_name if plan and not job else "",
        "GPUs": ", ".join(f"{count} × {model}" for model, count in models.items()),
        "GPU driver": ", ".join(sorted(drivers)),
        "limits": ", ".join(state.limits.as_options()),
        **(plan.identity if plan else {}),
    }
    facts = origin.provenance | {k: v for k, v in found.items() if v and k not in origin.provenance}
    return dict(sorted(facts.items(), key=lambda fact: fact[0].startswith("$")))
