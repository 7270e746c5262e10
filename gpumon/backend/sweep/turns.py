"""Who may use a device. Set-up is shared, and timing is exclusive.

A compile or an import needs no turn on a GPU, but takes a shared one where the CPU is the device.
"""

import time
from collections.abc import Hashable, Set
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from gpumon.backend.sweep.messages import Granted
from gpumon.backend.sweep.worker import Worker

Holder = TypeVar("Holder", bound=Hashable)
_ASLEEP_AFTER_S = 10.0


@dataclass
class Turns(Generic[Holder]):
    """One device's turns, first come, first served."""

    _waiting: dict[Holder, bool] = field(default_factory=dict)
    sharing: set[Holder] = field(default_factory=set)
    exclusive: Holder | None = None

    def ask(self, holder: Holder, exclusive: bool) -> None:
        self.leave(holder)
        self._waiting[holder] = exclusive

    def leave(self, holder: Holder) -> None:
        self._waiting.pop(holder, None)
        self.sharing.discard(holder)
        if self.exclusive == holder:
            self.exclusive = None

    def grant(self, asleep: Set[Holder] = frozenset()) -> list[Holder]:
        """Those whose turn has come. Nobody waits for a sharer that is ``asleep``."""
        granted = []
        for holder, exclusive in list(self._waiting.items()):
            if self.exclusive is not None or (exclusive and self.sharing - asleep):
                break
            del self._waiting[holder]
            granted.append(holder)
            if exclusive:
                self.exclusive = holder
            else:
                self.sharing.add(holder)
        return granted


class DeviceQueue:
    """Hands out turns on each device to the workers that ask."""

    def __init__(self) -> None:
        self._turns: dict[str | None, Turns[Worker]] = {None: Turns()}
        self._active_s: dict[Worker, float] = {}
        """When each sharer of the CPU was last seen to use it."""

    @property
    def is_timing_on_cpu(self) -> bool:
        """No worker may be started meanwhile."""
        return self._turns[None].exclusive is not None

    def note_started(self, worker: Worker) -> None:
        """A worker with no GPU shares the CPU until it has loaded the spec."""
        if worker.card is None:
            self._turns[None].sharing.add(worker)

    def ask(self, worker: Worker, exclusive: bool) -> None:
        worker.stop_clock()
        self._active_s.pop(worker, None)
        self._device_of(worker).ask(worker, exclusive)

    def leave(self, worker: Worker) -> None:
        self._device_of(worker).leave(worker)

    def grant(self) -> None:
        asleep = self._asleep()
        for turns in self._turns.values():
            for worker in turns.grant(asleep):
                worker.start_clock()
                if worker.ending:  # tearing its context down is work for the GPU too
                    worker.kill()
                else:
                    worker.link.send(Granted())

    def _asleep(self) -> set[Worker]:
        """A set-up that hangs on a lock or a download takes nothing from a timing."""
        now_s, before = time.monotonic(), self._active_s
        self._active_s = {
            each: before.get(each, now_s) if each.is_resting else now_s
            for each in self._turns[None].sharing
        }
        return {each for each, at_s in self._active_s.items() if now_s - at_s > _ASLEEP_AFTER_S}

    def _device_of(self, worker: Worker) -> Turns[Worker]:
        return self._turns.setdefault(worker.gpu.uuid if worker.gpu else None, Turns())
