"""AMD readings from the kernel's own files, for when amdsmi cannot be used."""

import os
import re
from pathlib import Path

from gpumon import metrics
from gpumon.records import Gpu
from gpumon.sensors.files import field, read_bytes, read_number, read_text
from gpumon.sensors.readings import GpuReading
from gpumon.units import printable

_AMD = "0x1002"


def _classes() -> Path:
    return Path(os.environ.get("GPUMON_SYSFS", "/sys"), "class")


def open_cards() -> list["Card"]:
    folders = {
        (card / "device").resolve()
        for card in _classes().glob("drm/card*")
        if re.fullmatch(r"card\d+", card.name) and read_text(card / "device/vendor") == _AMD
    }
    ours = sorted(
        (f for f in folders if (f / "mem_info_vram_total").exists()), key=lambda f: f.name
    )
    nodes = _compute_nodes()
    return [Card(folder, index, nodes) for index, folder in enumerate(ours)]


def _compute_nodes() -> list[tuple[str, int]]:
    """The PCI address and KFD's id of each GPU, in the order in which HIP numbers them."""
    found = []
    nodes = _classes().glob("kfd/kfd/topology/nodes/[0-9]*")
    for node in sorted(nodes, key=lambda each: (len(each.name), each.name)):
        properties = read_bytes(node / "properties")
        location, domain = field(properties, b"location_id "), field(properties, b"domain ")
        if (gpu_id := read_number(node / "gpu_id")) and location is not None:
            bus = f"{domain or 0:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}"
            found.append((bus, gpu_id))
    return found


class Card:
    def __init__(self, folder: Path, index: int, nodes: list[tuple[str, int]]) -> None:
        self._folder = folder
        self._sensors = next(folder.glob("hwmon/hwmon*"), folder)
        bus, serial = folder.name, read_text(folder / "unique_id")
        self._kfd_id = dict(nodes).get(bus)
        hip_uuid = f"GPU-{serial.zfill(16)}" if serial.strip("0") else None
        self.gpu = Gpu(
            uuid=hip_uuid or f"PCI-{bus}",
            index=index,
            name=printable(read_text(folder / "product_name")) or "AMD GPU",
            total_bytes=read_number(folder / "mem_info_vram_total"),
            vendor="amd",
            bus=bus,
            hip_id=next((n for n, (at, _) in enumerate(nodes) if at == bus), None),
            hip_uuid=hip_uuid,
            power_limit_w=self._sensor(1e6, "power1_cap") or None,
        )

    def read(self) -> GpuReading:
        used_bytes = read_number(self._folder / "mem_info_vram_used")
        if used_bytes is None:
            return GpuReading(self.gpu, problem=f"AMD GPU {self.gpu.index} cannot be read in sysfs")
        values: dict[str, int | float | None] = {
            metrics.GPU_USED: used_bytes,
            metrics.GPU_BUSY: read_number(self._folder / "gpu_busy_percent"),
            metrics.GPU_TEMPERATURE: self._sensor(1e3, "temp1_input", "temp2_input"),
            metrics.GPU_POWER: self._sensor(1e6, "power1_input", "power1_average"),
            metrics.GPU_CLOCK: self._sensor(1e6, "freq1_input"),
            metrics.GPU_MEMORY_CLOCK: self._sensor(1e6, "freq2_input"),
        }
        return GpuReading(self.gpu, values, self.processes())

    def processes(self) -> dict[int, int | None] | None:
        folder = _classes() / "kfd/kfd/proc"
        if self._kfd_id is None or not os.access(folder, os.R_OK):
            return None
        sizes = {
            int(process.name): read_number(process / f"vram_{self._kfd_id}")
            for process in folder.glob("[0-9]*")
        }
        return {pid: size for pid, size in sizes.items() if size}

    def _sensor(self, per_unit: float, *names: str) -> float | None:
        readings = (read_number(self._sensors / name) for name in names)
        return next((value / per_unit for value in readings if value is not None), None)
