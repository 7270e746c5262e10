"""The kinds of memory that a leak can be in, and the remedy for each."""

from typing import NamedTuple

from gpumon.protocol.events import Found


class RegionWords(NamedTuple):
    name: str
    remedy: str


_REGIONS = {
    "python": RegionWords("Python objects", "Look for a list, a dict or a cache that keeps them."),
    "heap": RegionWords(
        "malloc's heap, in use",
        "Look for arrays, tensors or bytes that are kept, or native code that never frees.",
    ),
    "heap_free": RegionWords(
        "freed heap that malloc keeps",
        "Call malloc_trim(0) now and then, or set MALLOC_MMAP_THRESHOLD_=65536.",
    ),
    "mapped": RegionWords(
        "mappings outside malloc's heap",
        "Look for an mmap never closed, threads that never end, or a library's own allocator.",
    ),
    "shared": RegionWords("shared memory", "Close and delete each segment once it is used."),
    "main_heap": RegionWords(
        "malloc's heap, in use or freed",
        "If malloc_trim(0) gives none back, look for data that is kept.",
    ),
    "private": RegionWords("private memory", "gpumon cannot tell which kind from outside."),
    "gpu_tensors": RegionWords("live GPU tensors", "Look for a list or a cache that keeps them."),
    "gpu_cache": RegionWords("PyTorch's GPU cache", "torch.cuda.empty_cache() may help."),
    "gpu_other": RegionWords("other GPU memory", "Look for compiled kernels that pile up."),
    "files": RegionWords("open files", "Close each once it has been used."),
}


def words_of(region: str) -> RegionWords:
    """A later release may know more of them."""
    return _REGIONS.get(region) or RegionWords(region.replace("_", " "), "")


def region_advice(found: Found) -> str:
    """For the largest part of a leak in a process's own memory. A GPU's bands word their own."""
    part = max(found.regions, key=found.regions.__getitem__, default=found.region)
    form = None if found.has_levelled else found.facts.get("form")
    if form == "gpu" and not (found.facts.get("bands") or found.setup.has_workers):
        return "Look for tensors or buffers that stay on the GPU. "
    if form != "host" or not part:
        return ""
    share, (name, remedy) = found.regions.get(part, 1), words_of(part)
    return f"{'It' if share > 0.85 else f'{share:.0%} of it'} is in {name}. {remedy} "
