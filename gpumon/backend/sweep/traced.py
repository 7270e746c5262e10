"""Candidates that run under a tracer. Whatever became of them, they are run again without it."""

from collections.abc import Mapping

from gpumon.backend.inspection_order import InspectionOrder
from gpumon.backend.sweep.results import SweepResults
from gpumon.backend.sweep.schedule import Assignment
from gpumon.backend.sweep.worker import Worker


class TracedTasks:
    def __init__(self, orders: Mapping[int, InspectionOrder], results: SweepResults) -> None:
        self._orders, self._results = orders, results
        self._waiting: list[Assignment] = []
        """Until the trace is over: the same candidate twice may leak only the first time."""

    def assign(self, worker: Worker, others: list[Worker]) -> None:
        order = self._orders.get(worker.pid)
        if order is None or order.is_done:
            worker.trace_folder = None
            self._results.assign(worker)
        elif not order.is_withdrawn:  # or else it is taking its census, which no task must wait for
            worker.trace_folder = str(order.folder)
            self._results.assign(worker)
            may_get_more = self._results.schedule.has_candidates and any(e.job for e in others)
            if worker.job is None and not may_get_more:
                order.withdraw()

    def set_aside(self, job: Assignment) -> None:
        self._waiting.append(job)

    def give_back_when_over(self) -> None:
        if self._waiting and all(e.is_withdrawn or e.is_done for e in self._orders.values()):
            while self._waiting:
                self._results.schedule.give_back(self._waiting.pop(0))
