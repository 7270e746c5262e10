"""Trouble in another program's job, or with the probe inside it."""

from gpumon.findings.words.facts import FindingFacts, Tense, Wording
from gpumon.protocol.events import Found
from gpumon.protocol.values import Real, Whole
from gpumon.units import format_ms

_FROM_LOGS = "Timings come from the job's output instead, and nothing can be replayed."
_NO_CAPS = "Caps and restart-workers do nothing to those workers. --restarts N still works."
_HOOKS = {
    "inductor_pool": ("the compile pool of PyTorch", _NO_CAPS),
    "pool": ("this multiprocessing.Pool", _NO_CAPS),
    "cuda": ("the CUDA allocator of PyTorch", "Its tensors and cache are not shown."),
}


class HostBound(FindingFacts, frozen=True, tag="host_bound"):
    EVIDENCE = ("python_ms", "device_ms", "devices")
    python_ms: Real
    device_ms: Real
    devices: Whole

    def words(self, found: Found, tense: Tense) -> Wording:
        devices = f"the {self.devices} devices" if self.devices > 1 else "the device"
        return Wording(
            f"Python {tense('takes', 'took')} {format_ms(self.python_ms)} of a step, "
            f"and {devices} {format_ms(self.device_ms)}.",
            "Faster kernels or more GPUs will gain little. Use a JIT or graphs, or larger batches.",
        )


class NonFiniteLoss(FindingFacts, frozen=True, tag="non_finite_loss"):
    EVIDENCE = ("step",)
    step: Whole

    def words(self, found: Found, tense: Tense) -> Wording:
        return Wording(
            f"The loss {tense('is', 'was')} not a finite number from step {self.step:,}.",
            f"Later steps {tense('are', 'were')} wasted. "
            "Lower the learning rate, or look for an overflow.",
        )


class NoProbe(FindingFacts, frozen=True, tag="no_probe"):
    def words(self, found: Found, tense: Tense) -> Wording:
        message = "No probe has said hello: the job is no Python, or runs with -I, -E or -S."
        return Wording(message, _FROM_LOGS)


class FailedHook(FindingFacts, frozen=True, tag="failed_hook"):
    hook: str
    version: str | None
    error: str

    @property
    def name(self) -> str:
        return _HOOKS[self.hook][0] if self.hook in _HOOKS else self.hook

    def words(self, found: Found, tense: Tense) -> Wording:
        known_as = f"{self.name} {self.version or ''}".strip()
        advice = _HOOKS[self.hook][1] if self.hook in _HOOKS else _FROM_LOGS
        return Wording(f"The probe does not know {known_as}: {self.error}.", advice)


class ProbeWarning(FindingFacts, frozen=True, tag="probe"):
    text: str
    """As the probe sent it. The finding's series is the probe's code for the warning."""

    def words(self, found: Found, tense: Tense) -> Wording:
        return Wording(self.text)
