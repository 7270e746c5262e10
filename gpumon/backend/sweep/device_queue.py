"""Hands out turns on each device to the workers that ask."""

import time

from gpumon.backend.messages import Granted
from gpumon.backend.sweep.turns import Turns
from gpumon.backend.sweep.worker import Worker

_CPU_PATIENCE_S = 1.0


class DeviceQueue:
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
