"""Who may use a device. Set-up is shared, timing is exclusive, and compiling needs no turn."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from gpumon.backend.sweep.messages import Granted
from gpumon.backend.sweep.worker import Worker

Holder = TypeVar("Holder", bound=Hashable)
_CPU_PATIENCE_S = 1.0


@dataclass
class Turns(Generic[Holder]):
    """One device's turns, first come, first served.

    With ``patience_s``, timing stops waiting for a set-up that has lasted that long. That suits a
    CPU, where a slow set-up is a compile or a hang, and would otherwise hold every worker up.
    """

    patience_s: float | None = None
    _waiting: dict[Holder, bool] = field(default_factory=dict)
    _shared_since_s: dict[Holder, float] = field(default_factory=dict)
    _exclusive: Holder | None = None

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiting)

    def ask(self, holder: Holder, exclusive: bool) -> None:
        self.leave(holder)
        self._waiting[holder] = exclusive

    def leave(self, holder: Holder) -> None:
        self._waiting.pop(holder, None)
        self._shared_since_s.pop(holder, None)
        if self._exclusive == holder:
            self._exclusive = None

    def grant(self, now_s: float) -> list[Holder]:
        """Those whose turn has come."""
        granted = []
        for holder, exclusive in list(self._waiting.items()):
            if self._exclusive is not None or (exclusive and self._is_shared(now_s)):
                break
            del self._waiting[holder]
            granted.append(holder)
            if exclusive:
                self._exclusive = holder
            else:
                self._shared_since_s[holder] = now_s
        return granted

    def _is_shared(self, now_s: float) -> bool:
        return any(
            self.patience_s is None or now_s - since_s < self.patience_s
            for since_s in self._shared_since_s.values()
        )


class DeviceQueue:
    """Hands out turns on each device to the workers that ask."""

    def __init__(self) -> None:
        self._turns: dict[str | None, Turns[Worker]] = {None: Turns(_CPU_PATIENCE_S)}

    @property
    def needs_time(self) -> bool:
        """Whether a turn may come due with no word from any worker."""
        return self._turns[None].is_awaited

    def ask(self, worker: Worker, exclusive: bool) -> None:
        worker.stop_clock()
        self._device_of(worker).ask(worker, exclusive)

    def leave(self, worker: Worker) -> None:
        self._device_of(worker).leave(worker)

    def grant(self) -> None:
        for turns in self._turns.values():
            for worker in turns.grant(time.monotonic()):
                worker.start_clock()
                if worker.ending:  # tearing its context down is work for the GPU too
                    worker.kill()
                else:
                    worker.link.send(Granted())

    def _device_of(self, worker: Worker) -> Turns[Worker]:
        return self._turns.setdefault(worker.gpu.uuid if worker.gpu else None, Turns())
