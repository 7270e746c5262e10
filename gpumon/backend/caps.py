"""Holding each worker to --max-rss, --max-gpu-memory and --timeout."""

from gpumon import metrics
from gpumon.backend import policy
from gpumon.backend.gpu_watch import GpuWatch, Holder
from gpumon.backend.messages import Compare, Measure
from gpumon.backend.policy import Ending, Usage
from gpumon.backend.pool_monitor import PoolMonitor
from gpumon.backend.worker import Worker
from gpumon.records import Limits


class Caps:
    def __init__(self, monitor: PoolMonitor, gpus: GpuWatch) -> None:
        self._monitor, self._gpus = monitor, gpus

    def usage(self, worker: Worker, limits: Limits) -> Usage:
        """Only what a cap needs is read."""
        if not limits.max_rss_bytes and not limits.max_gpu_memory:
            return Usage()
        branch = self._monitor.read_branch(worker.pid)
        gpu = self._gpus.identify(worker.gpu) or worker.gpu
        sizes = [each.total_bytes for each in ([gpu] if gpu else self._gpus.gpus)]
        return Usage(
            # The largest process, not the sum: a forked child reports its parent's pages too.
            rss_bytes=max((member.rss_bytes or 0 for member in branch), default=None),
            gpu_bytes=self._gpus.held_by([each.pid for each in branch]) or reserved_bytes(worker),
            gpu_size_bytes=min(filter(None, sizes), default=None),
        )

    def reason_to_kill(self, worker: Worker, limits: Limits) -> Ending | None:
        task = worker.job.task if worker.job else None
        if isinstance(task, Measure | Compare):
            return policy.reason_to_kill(limits, worker.task_s, self.usage(worker, limits))
        if task or not worker.ready:
            return policy.reason_to_kill_loading(limits, worker.busy_s)
        return None


def reserved_bytes(worker: Holder) -> int | None:
    return sum(figures.get(metrics.RESERVED) or 0 for figures in worker.allocators.values()) or None
