"""The GPUs that a run has seen, and their latest readings."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from gpumon.protocol import metrics
from gpumon.protocol.events import Event, GpusFound, Sample
from gpumon.protocol.records import Gpu
from gpumon.state.placement import Placed
from gpumon.state.processes import Processes


def gpu_label(gpu: Gpu, mixed: bool) -> str:
    vendor = gpu.vendor.upper() if mixed else "GPU"
    label = f"{vendor} {gpu.index}" + ("" if gpu.slot is None else f".{gpu.slot}")
    return f"{gpu.host} {label}" if gpu.host else label


@dataclass(eq=False)
class Gpus:
    cards: dict[str, Gpu] = field(default_factory=dict)
    """By UUID. Those of the latest backend come first."""
    found: GpusFound | None = None
    latest: dict[str, metrics.Figures] = field(default_factory=dict)
    held: metrics.Figures = field(default_factory=dict)
    """What the driver last gave for each of the job's processes, by ``SOURCE@UUID``."""

    def label(self, uuid: str) -> str:
        """``GPU 2``, ``GPU 2.1`` for a MIG slice, and ``AMD 0`` where vendors are mixed."""
        gpu = self.cards.get(uuid)
        if gpu is None:
            return uuid[:12]
        return gpu_label(gpu, mixed=any(each.vendor != gpu.vendor for each in self.cards.values()))

    def holdings(self, processes: Processes) -> dict[str, dict[str, float]]:
        """What each live process has on each GPU, by UUID and then by source.

        Where the driver does not say, as in a container, it is what PyTorch has reserved.
        """
        holdings: dict[str, dict[str, float]] = {}
        for source, process in processes.alive.items():
            for uuid, figures in process.allocators.items():
                if reserved_bytes := figures.get(metrics.RESERVED):
                    holdings.setdefault(uuid, {})[source] = reserved_bytes
        for key, size_bytes in self.held.items():
            source, _, uuid = key.partition("@")
            if size_bytes and source in processes.alive:
                holdings.setdefault(uuid, {})[source] = size_bytes
        return holdings

    def apply(self, event: Event) -> None:
        if isinstance(event, Sample):
            if metrics.GPU_USED in event.values:
                self.held = event.values.get(metrics.GPU_HELD, {})
            for uuid in event.values.get(metrics.GPU_USED, ()):
                self.latest[uuid] = {m: event.values.get(m, {}).get(uuid) for m in metrics.OF_GPUS}
        elif isinstance(event, GpusFound):
            here = {gpu.uuid: gpu for gpu in event.gpus}
            self.found, self.cards = event, here | self.cards | here

    @classmethod
    def merge(cls, parts: Placed["Gpus"]) -> "Gpus":
        merged = cls()
        for place, own in parts:
            merged.held |= {place.source(key): size for key, size in own.held.items()}
            here = {gpu.uuid for gpu in own.found.gpus} if own.found else set()
            for uuid in filter(own.cards.__contains__, place.gpus):
                gpu = own.cards[uuid]
                merged.cards[uuid] = replace(gpu, host=place.host) if uuid in here else gpu
                if uuid in own.latest:
                    merged.latest[uuid] = own.latest[uuid]
        if first := next((own.found for _, own in parts if own.found), None):
            problem = None if merged.cards else first.problem
            merged.found = GpusFound(0, list(merged.cards.values()), problem, first.note)
        return merged
