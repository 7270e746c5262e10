"""The commands that change a live pool."""

from collections.abc import Iterable

from gpumon.backend.recorder import Recorder
from gpumon.backend.sweep.pool import Pool
from gpumon.protocol.commands import Reply, RestartWorkers, SetLimits
from gpumon.protocol.limits import Limits


def restart_workers(pool: Pool, command: RestartWorkers) -> Reply:
    seated = pool.seated
    if command.worker is None:
        chosen, who = list(seated.values()), "every worker"
    elif command.worker in seated:
        chosen, who = [seated[command.worker]], f"worker {command.worker}"
    else:
        return no_such_worker(command.worker, seated)
    pool.restart(chosen, command.now)
    return Reply(True, f"Restarting {who} {'now' if command.now else 'after its candidate'}.")


def no_such_worker(number: int, numbers: Iterable[int]) -> Reply:
    listed = ", ".join(map(str, sorted(numbers))) or "none"
    return Reply(False, f"There is no worker {number}. The workers are: {listed}.")


def set_limits(pool: Pool, recorder: Recorder, command: SetLimits) -> Reply:
    before, limits = pool.limits, command.applied_to(pool.limits)
    if problem := pool.limits_problem(limits):
        return Reply(False, problem)
    pool.limits = limits
    if limits != before:
        pool.record_limits()
    return announce_limits(recorder, before, limits)


def announce_limits(recorder: Recorder, before: Limits, limits: Limits) -> Reply:
    changes = [
        now for now, was in zip(limits.phrases(), before.phrases(), strict=True) if now != was
    ]
    if limits == before:
        return Reply(True, "The limits are already set that way.")
    reason = ", ".join(changes or limits.phrases())
    recorder.notice("limits", f"Limits changed: {reason}.", reason)
    return Reply(True, f"Set {reason}.")
