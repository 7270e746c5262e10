"""The replies to commands that every kind of run gives alike."""

from collections.abc import Iterable

from gpumon.backend.recorder import Recorder
from gpumon.protocol.commands import Reply
from gpumon.protocol.limits import Limits


def no_such_worker(number: int, numbers: Iterable[int]) -> Reply:
    listed = ", ".join(map(str, sorted(numbers))) or "none"
    return Reply(False, f"There is no worker {number}. The workers are: {listed}.")


def announce_limits(recorder: Recorder, before: Limits, limits: Limits) -> Reply:
    changes = [
        now for now, was in zip(limits.phrases(), before.phrases(), strict=True) if now != was
    ]
    if limits == before:
        return Reply(True, "The limits are already set that way.")
    reason = ", ".join(changes or limits.phrases())
    recorder.notice("limits", f"Limits changed: {reason}.", reason)
    return Reply(True, f"Set {reason}.")
