"""Trouble with a GPU, or with its driver's readings."""

from gpumon.findings.words.facts import FindingFacts, Tense, Wording
from gpumon.protocol import metrics
from gpumon.protocol.events import Found
from gpumon.protocol.values import Real, Whole
from gpumon.units import format_size


class Fragmentation(FindingFacts, frozen=True, tag="fragmentation"):
    label: str
    split_bytes: Real
    pool_bytes: Real
    retries: Whole

    def words(self, found: Found, tense: Tense) -> Wording:
        retried = f" {self.retries:,} of its allocations had to be retried." if self.retries else ""
        return Wording(
            f"On {self.label}, {format_size(self.split_bytes)} of the "
            f"{format_size(self.pool_bytes)} that PyTorch {tense('reserves is', 'reserved was')} "
            f"in fragments that it {tense('cannot', 'could not')} return.{retried}",
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
            f"{tense(', or restart the workers', '') * found.setup.has_workers}.",
        )


class Throttled(FindingFacts, frozen=True, tag="throttled"):
    EVIDENCE = ("gpu", "trials")
    label: str
    reason_bits: Whole
    gpu: str
    trials: Whole

    def words(self, found: Found, tense: Tense) -> Wording:
        reasons = metrics.throttle_reasons(self.reason_bits)
        flagged = f" Trials that were timed under it are flagged: {self.trials:,}."
        return Wording(
            f"{self.label} {tense('is', 'was')} slowed by: {reasons}.{flagged * bool(self.trials)}",
            f"Times taken {tense('now', 'then')} may be too slow. "
            "Lock its clocks lower, or cool it, to compare them.",
        )


class GpuRefused(FindingFacts, frozen=True, tag="gpu_refused"):
    EVIDENCE = ("gpu", "name")
    label: str
    gpu: str | None
    name: str
    error: str
    is_in_use: bool

    @property
    def why(self) -> str:
        return self.error.rstrip(".") + ", and another program is using it" * self.is_in_use

    def words(self, found: Found, tense: Tense) -> Wording:
        return Wording(
            f"{self.label} refused a worker, and was set aside: {self.why}.",
            "It is tried again now and then, and the sweep fails only if no GPU takes a worker. "
            "`nvidia-smi` or `amd-smi` shows its compute mode, and who holds it.",
        )


class DriverFault(FindingFacts, frozen=True, tag="driver"):
    error: str

    def words(self, found: Found, tense: Tense) -> Wording:
        return Wording(
            f"{self.error}.",
            "Its readings have a gap, and return by themselves. "
            "`gpumon doctor` looks for the cause.",
        )
