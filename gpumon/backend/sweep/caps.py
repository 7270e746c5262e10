"""Holding each worker to --max-rss, --max-gpu-memory and --timeout."""

from gpumon.backend import policy
from gpumon.backend.messages import Compare, Measure
from gpumon.backend.policy import Ending, Usage
from gpumon.backend.sampling.gpu_watch import GpuWatch, reserved_bytes
from gpumon.backend.sweep.pool_monitor import PoolMonitor
from gpumon.backend.sweep.worker import Worker
from gpumon.protocol.limits import Limits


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
            gpu_bytes=self.gpu_bytes(worker),
            gpu_size_bytes=min(filter(None, sizes), default=None),
        )

    def gpu_bytes(self, worker: Worker) -> int | None:
        """The driver's figure for it and its children, or else what PyTorch reserves."""
        return self.driver_bytes(worker) or reserved_bytes(worker)

    def driver_bytes(self, worker: Worker) -> int | None:
        return self._gpus.held_by([each.pid for each in self._monitor.tree.branch(worker.pid)])

    def reason_to_kill(self, worker: Worker, limits: Limits) -> Ending | None:
        task = worker.job.task if worker.job else None
        if isinstance(task, Measure | Compare):
            return policy.reason_to_kill(limits, worker.task_s, self.usage(worker, limits))
        if task or not worker.ready:
            return policy.reason_to_kill_loading(limits, worker.busy_s)
        return None
