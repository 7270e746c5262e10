"""The limits that a user sets on a run."""

from gpumon.protocol.values import Real, Value, Whole

MAX_WORKERS = 256
DEFAULT_TIMEOUT_S = 300.0


class Size(Value, frozen=True):
    """Bytes, or a share of something whose size only the backend knows."""

    bytes: Whole | None = None
    share: Real | None = None

    def of(self, whole_bytes: int | None) -> int | None:
        return round(self.share * whole_bytes) if self.share and whole_bytes else self.bytes


class Limits(Value, frozen=True):
    """What a user can change while a run is live. None is no limit, or the default count."""

    workers: int | None = None
    max_tasks: int | None = None
    max_rss_bytes: Whole | None = None
    timeout_s: Real | None = None
    max_gpu_memory: Size | None = None
    max_total_bytes: Whole | None = None
    guard: bool = True

    @property
    def for_probes(self) -> dict[str, int | None]:
        """As the control file has them."""
        return {"max_rss_bytes": self.max_rss_bytes, "max_tasks": self.max_tasks}
