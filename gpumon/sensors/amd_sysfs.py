"""AMD readings from the kernel's own files, for when amdsmi cannot be used."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from gpumon.protocol import metrics
from gpumon.protocol.records import Gpu
from gpumon.sensors.files import field, read_bytes, read_number, read_text
from gpumon.sensors.readings import GpuReading
from gpumon.units import printable

_AMD = "0x1002"
_PROC = Path("/proc")
_APU_TABLE_FORMATS = (2, 3)
_MAX_CARVE_OUT_BYTES = 1 << 30  # a discrete card of 2 GiB is as small beside a large host's GTT
_BUFFERS = re.compile(rb"^drm-(?:memory|resident)-(vram|gtt):\s*(\d+) ?([KM]?)", re.MULTILINE)
_UNITS = {b"": 1, b"K": 1 << 10, b"M": 1 << 20}


@dataclass(frozen=True)
class _Node:
    """A GPU as the compute driver, KFD, knows it."""

    bus: str
    kfd_id: int
    hip_id: int
    size_bytes: int | None


def is_apu(vram_bytes: int | None, gtt_bytes: int | None, table_format: int | None) -> bool:
    """Whether its VRAM is only a carve-out of the host's RAM, and the rest of its memory is GTT.

    The kernel gives APUs their own formats of the table of metrics. MI300A has a discrete card's
    format, but no VRAM.
    """
    if vram_bytes is None or not gtt_bytes:
        return False
    is_tiny = vram_bytes <= min(_MAX_CARVE_OUT_BYTES, gtt_bytes // 4)
    return is_tiny or table_format in _APU_TABLE_FORMATS


def _classes() -> Path:
    return Path(os.environ.get("GPUMON_SYSFS", "/sys"), "class")


def open_cards() -> list["SysfsCard"]:
    folders = {
        (card / "device").resolve()
        for card in _classes().glob("drm/card*")
        if re.fullmatch(r"card\d+", card.name) and read_text(card / "device/vendor") == _AMD
    }
    ours = sorted((f for f in folders if any(f.glob("mem_info_*_total"))), key=lambda f: f.name)
    nodes = _compute_nodes()
    return [SysfsCard(folder, index, nodes) for index, folder in enumerate(ours)]


def _compute_nodes() -> list[_Node]:
    found: list[_Node] = []
    nodes = _classes().glob("kfd/kfd/topology/nodes/[0-9]*")
    for node in sorted(nodes, key=lambda each: (len(each.name), each.name)):
        properties = read_bytes(node / "properties")
        location, domain = field(properties, b"location_id "), field(properties, b"domain ")
        if (gpu_id := read_number(node / "gpu_id")) and location is not None:
            bus = f"{domain or 0:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}"
            size_bytes = field(read_bytes(node / "mem_banks/0/properties"), b"size_in_bytes ")
            found.append(_Node(bus, gpu_id, len(found), size_bytes))
    return found


class SysfsCard:
    def __init__(self, folder: Path, index: int, nodes: list[_Node]) -> None:
        self._folder = folder
        self._sensors = next(folder.glob("hwmon/hwmon*"), folder)
        bus, serial = folder.name, read_text(folder / "unique_id")
        self._node = node = next((each for each in nodes if each.bus == bus), None)
        vram, gtt = (read_number(folder / f"mem_info_{pool}_total") for pool in ("vram", "gtt"))
        table = read_bytes(folder / "gpu_metrics")
        self.is_apu = (
            is_apu(vram or 0, gtt, table[2] if len(table) > 2 else None)
            or read_text(self._sensors / "in1_label") == "vddnb"  # older APUs have no table
        )
        sizes = {"vram": vram, "gtt": gtt if self.is_apu else None}
        self._pools = [pool for pool, size in sizes.items() if size]
        total_bytes = sum(filter(None, sizes.values()))
        if not vram and node and node.size_bytes:  # MI300A's GTT total is that of all its sockets
            total_bytes = node.size_bytes
        hip_uuid = f"GPU-{serial.zfill(16)}" if serial.strip("0") else None
        self.gpu = Gpu(
            uuid=hip_uuid or f"PCI-{bus}",
            index=index,
            name=printable(read_text(folder / "product_name")) or "AMD GPU",
            total_bytes=total_bytes or None,
            vendor="amd",
            bus=bus,
            hip_id=node.hip_id if node else None,
            hip_uuid=hip_uuid,
            power_limit_w=self._sensor(1e6, "power1_cap") or None,
        )

    def read(self) -> GpuReading:
        used_bytes = self.used_bytes()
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

    def used_bytes(self) -> int | None:
        sizes = [read_number(self._folder / f"mem_info_{pool}_used") for pool in self._pools]
        return sum(filter(None, sizes)) if sizes and None not in sizes else None

    def processes(self) -> dict[int, int | None] | None:
        folder = _classes() / "kfd/kfd/proc"
        if self._node is None or not os.access(folder, os.R_OK):
            return None
        # KFD counts only what was asked for as VRAM, though an APU may have given GTT for it.
        sizes = {
            int(process.name): max(
                read_number(process / f"vram_{self._node.kfd_id}") or 0,
                self._buffer_bytes(process.name) if self.is_apu else 0,
            )
            for process in folder.glob("[0-9]*")
        }
        return {pid: size for pid, size in sizes.items() if size}

    def _buffer_bytes(self, pid: str) -> int:
        """A process's VRAM and GTT. Several of its descriptors may be one client of the driver."""
        sizes = {}
        with contextlib.suppress(OSError):
            for path in (_PROC / pid / "fdinfo").iterdir():
                if self._folder.name.encode() in (about := read_bytes(path)):
                    client = field(about, b"drm-client-id:")
                    for pool, number, unit in _BUFFERS.findall(about):
                        sizes[client, pool] = int(number) * _UNITS[unit]
        return sum(sizes.values())

    def _sensor(self, per_unit: float, *names: str) -> float | None:
        readings = (read_number(self._sensors / name) for name in names)
        return next((value / per_unit for value in readings if value is not None), None)
