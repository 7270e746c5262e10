"""Trouble in another program's job, or with the probe inside it."""

from typing import NamedTuple

from gpumon.findings.words.facts import FindingFacts, Tense, Wording
from gpumon.protocol.events import Found
from gpumon.protocol.values import Real, Whole
from gpumon.units import format_ms

_FROM_LOGS = "Timings come from the job's output instead, and nothing can be replayed."
_PRINTS = _FROM_LOGS + " The job prints them if {} is set."
_NO_CAPS = "Caps and restart-workers do nothing to those workers. --restarts N still works."


class HookUse(NamedTuple):
    library: str
    part: str
    lost: str
    """Without it."""
    has_caps: bool = False
    has_trials: bool = False


HOOKS = {
    "triton": HookUse(
        "Triton", "autotuner", _PRINTS.format("TRITON_PRINT_AUTOTUNING=1"), has_trials=True
    ),
    "triton_winners": HookUse("Triton", "launches", "The job runs as it would without --winners."),
    "triton_workers": HookUse("Triton", "autotuner", "The job tunes in place, as without --tune."),
    "triton_space": HookUse("Triton", "launches", "--kernel is launched as the job has it."),
    "triton_watch": HookUse(
        "Triton", "compiler", "Trials have no compile times or resources, and compile in turns."
    ),
    "triton_resources": HookUse(
        "Triton", "compiled kernels", "Trials do not show registers, spills or shared memory."
    ),
    "triton_launches": HookUse(
        "Triton", "launches", "Winners do not record their kernels, which apply() checks."
    ),
    "triton_configs": HookUse(
        "Triton", "launches", "A kernel gets only the values that its spec passes to it."
    ),
    "triton_interpreter": HookUse("Triton", "interpreter", "Loops may need NumPy 2.3 or older."),
    "tinygrad": HookUse("tinygrad", "BEAM search", _PRINTS.format("DEBUG=2"), has_trials=True),
    "inductor": HookUse("PyTorch", "max-autotune", _FROM_LOGS, has_trials=True),
    "inductor_pointwise": HookUse(
        "PyTorch", "pointwise tuner", "Its configs are not shown or replayed.", has_trials=True
    ),
    "inductor_precompile": HookUse(
        "PyTorch",
        "precompiling",
        "Choices that fail to compile are not shown, and a restart compiles every choice again.",
    ),
    "inductor_pool": HookUse("PyTorch", "compile pool", _NO_CAPS, has_caps=True),
    "compiles": HookUse(
        "PyTorch", "compile callbacks", "The growth of the first compiles may be taken for a leak."
    ),
    "cuda": HookUse("PyTorch", "CUDA allocator", "Its tensors and cache are not shown."),
    "pool": HookUse("Python", "multiprocessing.Pool", _NO_CAPS, has_caps=True),
    "executor": HookUse("Python", "ProcessPoolExecutor", _NO_CAPS, has_caps=True),
    "forkserver": HookUse("Python", "forkserver", "There is no warning of its use under ROCm."),
    "loky": HookUse("joblib or loky", "pool", _NO_CAPS, has_caps=True),
    "joblib": HookUse("joblib", "batching", "A worker may pass its cap by more, within a batch."),
}
"""By the name that the probe or the worker gives to ``Hook``."""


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
    def use(self) -> HookUse:
        return HOOKS.get(self.hook) or HookUse(self.hook, "code", _FROM_LOGS)

    @property
    def name(self) -> str:
        return f"the {self.use.part} of {self.use.library}"

    @property
    def misfit(self) -> str:
        return f"gpumon's hook does not fit {self.name} {self.version or ''}".strip()

    def words(self, found: Found, tense: Tense) -> Wording:
        cause = self.error.partition("\n")[0].rstrip(".")
        return Wording(f"{self.misfit}: {cause}.", self.use.lost)


class ProbeWarning(FindingFacts, frozen=True, tag="probe"):
    text: str
    """As the probe sent it. The finding's series is the probe's code for the warning."""

    def words(self, found: Found, tense: Tense) -> Wording:
        return Wording(self.text)
