"""What a run has and was given, so that advice speaks only of what could help it."""

from msgspec.structs import replace

from gpumon.protocol.events import Found
from gpumon.protocol.limits import option_of
from gpumon.protocol.records import Remedy, Setup
from gpumon.state.current import CurrentState


def setup_of(current: CurrentState) -> Setup:
    job = current.request.job
    options = [option_of(name) for name in current.limits.caps]
    options += ["--restarts"] * bool(job and job.restarts)
    options += ["--on-limit"] * bool(job and job.on_limit != "alert")
    return Setup(
        has_workers=job is None or bool(current.processes.workers),
        has_candidates=job is None or current.done > 0,
        options=tuple(options),
    )


def fitted(found: Found, setup: Setup, before: Found | None) -> Found:
    """Workers come and go, and are all gone at the end."""
    setup = replace(
        setup, has_workers=setup.has_workers or bool(before and before.setup.has_workers)
    )
    is_futile = found.remedy and found.remedy.restart and not setup.has_workers
    return replace(
        found, setup=setup, remedy=Remedy(restart_job=True) if is_futile else found.remedy
    )
