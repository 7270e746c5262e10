"""What a compiled Triton kernel needs, and whether it fits a target, worked out with no GPU."""

import re
import struct
from typing import Any

from gpumon.units import KIB, format_size
from gpumon.worker.channel import Json
from gpumon.worker.triton_fit import hook

# The most shared memory (AMD: LDS) that one block can ask for.
SHARED_KIB = {
    "cuda:70": 96,
    "cuda:72": 96,
    "cuda:75": 64,
    "cuda:80": 163,
    "cuda:86": 99,
    "cuda:87": 163,
    "cuda:89": 99,
    "cuda:90": 227,
    "cuda:100": 227,
    "cuda:103": 227,
    "cuda:110": 227,
    "cuda:120": 99,
    "cuda:121": 99,
    "hip:gfx908": 64,
    "hip:gfx90a": 64,
    "hip:gfx942": 64,
    "hip:gfx950": 160,
    **{f"hip:gfx{model}": 64 for model in (1030, 1100, 1101, 1102, 1150, 1151, 1200, 1201)},
}
_MAX_THREADS = 1024
_MAX_TENSOR_MEMORY_COLUMNS = 512
_REGISTER_COUNT, _STACK_SIZE = 0x2F, 0x12  # attributes in a cubin's .nv.info section


class OutOfResources(Exception):
    """Named as Triton's own is, which a GPU raises when it loads such a kernel."""


def _cubin_attributes(cubin: bytes) -> dict[int, int]:
    """The figures that ``cuobjdump --dump-resource-usage`` prints, without starting it."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    entry_size, count, names_index = struct.unpack_from("<HHH", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + n * entry_size) for n in range(count)]
    found: dict[int, int] = {}
    for name, position, size in sections:
        if cubin.startswith(b".nv.info\0", sections[names_index][1] + name):
            end = position + size
            while position < end:
                form, attribute, length = struct.unpack_from("<BBH", cubin, position)
                if form == 4 and length == 8:  # a symbol, then its value
                    (value,) = struct.unpack_from("<I", cubin, position + 8)
                    found[attribute] = max(value, found.get(attribute, 0))
                position += 4 + (length if form == 4 else 0)
    return found


def _amd_figure(assembly: str, name: str) -> int | None:
    match = re.search(rf"\.{name}:\s*(\d+)", assembly)
    return int(match[1]) if match else None


@hook("triton_resources").guard
def resources_of(kernels: list[Any]) -> Json | None:
    """The largest needs among the kernels that one candidate launched. Spills are per thread."""
    needs = []
    for kernel in kernels:
        if "cubin" in kernel.asm:
            attributes = _cubin_attributes(kernel.asm["cubin"])
            registers, spill_bytes = attributes.get(_REGISTER_COUNT), attributes.get(_STACK_SIZE)
        else:
            assembly = kernel.asm["amdgcn"]
            spilled = _amd_figure(assembly, "vgpr_spill_count")
            registers, spill_bytes = _amd_figure(assembly, "vgpr_count"), spilled and 4 * spilled
        needs.append((registers, spill_bytes, kernel.metadata.shared))
    if not needs:
        return None
    return {
        name: max((figure for figure in figures if figure is not None), default=None)
        for name, *figures in zip(("registers", "spill_bytes", "shared_bytes"), *needs, strict=True)
    }


def require_fit(kernel: Any, target: str) -> None:
    metadata = kernel.metadata
    limit = SHARED_KIB[target] * KIB
    threads = metadata.num_warps * metadata.target.warp_size
    columns = getattr(metadata, "tmem_size", None) or 0
    if metadata.shared > limit:
        needed = (
            f"{format_size(metadata.shared)} of shared memory; {target} has {format_size(limit)}"
        )
    elif threads > _MAX_THREADS:
        needed = f"{threads} threads a block; {target} allows {_MAX_THREADS}"
    elif columns > _MAX_TENSOR_MEMORY_COLUMNS:
        needed = f"{columns} columns of tensor memory; {target} has {_MAX_TENSOR_MEMORY_COLUMNS}"
    else:
        return
    raise OutOfResources(f"needs {needed}")
