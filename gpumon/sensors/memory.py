"""How much host memory a job may use: the machine's, or its cgroup's if that is less."""

from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _counter(path: Path, name: str) -> int | None:
    for line in _text(path).splitlines():
        fields = line.split()
        if len(fields) > 1 and fields[0].rstrip(":") == name:
            return int(fields[1]) * (1024 if fields[-1] == "kB" else 1)
    return None


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the unreclaimable use of our cgroup and its ancestors, where limited."""
    entries = [line.split(":", 2) for line in _text(root / "proc/self/cgroup").splitlines()]
    version_1 = [path for _, controllers, path in entries if "memory" in controllers.split(",")]
    version_2 = [path for _, controllers, path in entries if not controllers]
    if version_1:
        mount, group = root / "sys/fs/cgroup/memory", Path(version_1[0])
        limit_file, usage_file = "memory.limit_in_bytes", "memory.usage_in_bytes"
        cache = "total_inactive_file"
    elif version_2:
        mount, group = root / "sys/fs/cgroup", Path(version_2[0])
        limit_file, usage_file, cache = "memory.max", "memory.current", "inactive_file"
    else:
        return
    for ancestor in (group, *group.parents):
        folder = mount / ancestor.relative_to("/")
        limit, usage = _text(folder / limit_file).strip(), _text(folder / usage_file).strip()
        if limit.isdigit() and usage.isdigit():
            yield int(limit), int(usage) - (_counter(folder / "memory.stat", cache) or 0)


def limit_bytes(root: Path = _ROOT) -> int | None:
    total = _counter(root / "proc/meminfo", "MemTotal")
    return None if total is None else min([total, *(limit for limit, _ in _cgroups(root))])


def available_bytes(root: Path = _ROOT) -> int | None:
    free = _counter(root / "proc/meminfo", "MemAvailable")
    return None if free is None else min([free, *(limit - used for limit, used in _cgroups(root))])


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since boot, in any cgroup."""
    return _counter(_ROOT / "proc/vmstat", "oom_kill") or 0
