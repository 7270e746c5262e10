"""The kinds of memory that a leak can be in, and the remedy for each."""

from typing import NamedTuple

from gpumon.protocol.events import Found


class RegionWords(NamedTuple):
    name: str
    remedy: str = ""
    """Empty where the finding's own words have it."""


REGIONS = {
    "python": RegionWords("Python objects", "Look for a list, a dict or a cache that keeps them."),
    "heap": RegionWords(
        "malloc's heap, in use",
        "Look for arrays, tensors or bytes that are kept, or native code that never frees.",
    ),
    "heap_free": RegionWords(
        "heap that was freed, but that malloc keeps",
        "Call malloc_trim(0) now and then, or set MALLOC_MMAP_THRESHOLD_=65536.",
    ),
    "mapped": RegionWords(
        "mappings outside malloc's heap",
        "Look for an mmap that is never closed, or a library with an allocator of its own.",
    ),
    "shared": RegionWords("shared memory", "Close each shared mapping once it has been used."),
    "main_heap": RegionWords(
        "malloc's heap, in use or freed",
        "If malloc_trim(0) gives none back, look for data that is kept.",
    ),
    "private": RegionWords(
        "private memory of a kind that could not be told",
        "That takes leave to trace the process, and glibc's malloc.",
    ),
    "gpu_tensors": RegionWords("live tensors on the GPU"),
    "gpu_cache": RegionWords("PyTorch's cache on the GPU"),
    "gpu_other": RegionWords("GPU memory outside PyTorch's allocator"),
    "files": RegionWords("open files"),
}


def name_of(region: str) -> str:
    return REGIONS[region].name if region in REGIONS else region.replace("_", " ")


def region_advice(found: Found) -> str:
    """For the largest part of a leak in a process's own memory."""
    part = max(found.regions, key=found.regions.__getitem__, default=found.region)
    if found.facts.get("form") != "host" or found.has_levelled or part not in REGIONS:
        return ""
    share = found.regions.get(part, 1)
    return f"{'It' if share > 0.85 else f'{share:.0%} of it'} is in {name_of(part)}. " + (
        f"{REGIONS[part].remedy} "
    )
