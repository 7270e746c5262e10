"""The values that events and commands are made of.

Stored runs hold them, so a field may be added, with a default, but never renamed or removed.
"""

from typing import Any, Literal

from msgspec.structs import force_setattr

from gpumon.protocol.limits import DEFAULT_TIMEOUT_S, Limits, RunKind
from gpumon.protocol.values import Real, Value, Whole, Word

MAX_SHARDS = 4096
PROBE_SOCKET, CONTROL_FILE, REPLAY_FILE = "probes", "control.json", "replay.jsonl"
"""In a wrapped job's scratch folder."""
WINNERS_FILE = "winners.json"
"""In the run folder of a job with ``--winners``."""

State = Literal["running", "paused", "finished", "stopped", "failed", "interrupted"]
PartState = State | Literal["queued", "absent"]
"""A part is ``absent`` if nothing has started it, and nothing is known to be about to."""
Status = Literal[
    "ok", "wrong", "failed", "out_of_resources", "out_of_memory", "timeout", "crashed", "skipped"
]
Timing = Literal["measured", "interpreted", "cached", "compile_only", "estimated"]
TimedBy = Literal["clock", "gpu_wait", "events", "cuda_graph", "timer"]
SearchName = Literal["grid", "random", "model"]
SearchEnd = Literal["exhausted", "trials", "budget", "converged"]
Role = Literal["backend", "main", "worker", "spare", "compiler", "helper"]
Phase = Literal["starting", "ready", "retiring", "gone"]
Evidence = dict[str, Whole | Real | str | bool | list[Any] | dict[str, Any] | None]

LIVE_STATES: tuple[State, ...] = ("running", "paused")


class Job(Value, frozen=True):
    """Another program's job: one that is attached to has a ``pid``.

    ``command`` is for reading, with secrets hidden. Only a resume runs it, if it ``is_whole``.
    """

    name: str
    command: str
    pid: int | None = None
    start_ticks: int | None = None
    logs: tuple[str, ...] = ()
    on_limit: Literal["alert", "pause", "stop"] = "alert"
    restarts: int = 0
    is_whole: bool = False
    tune: bool = False
    """Whether gpumon's workers tune its Triton kernels."""
    kernel: str | None = None
    space: dict[str, list[Any]] | None = None
    """The values that ``kernel`` is to be tuned over, besides its own."""
    winners: str | None = None
    """The source whose winners it uses."""


class Attachment(Value, frozen=True):
    """A process to attach to, as the user chose it."""

    pid: int
    start_ticks: int
    log: str = ""
    max_total_bytes: int | None = None
    on_limit: Literal["alert", "pause", "stop"] = "alert"


class Request(Value, frozen=True):
    """A sweep or a job, as it was asked for. ``spec`` is an absolute path or a built-in's name."""

    spec: str | None
    python: str
    cwd: str
    device: str = "auto"
    target: str | None = None
    trials: int | None = None
    budget_s: float | None = None
    seed: int | None = None
    interval_s: float = 1.0
    limits: Limits = Limits(timeout_s=DEFAULT_TIMEOUT_S)
    on_alert: str | None = None
    job: Job | None = None
    parts: int | None = None
    """How many shards a sweep is split into, or how many ranks a job has."""
    part: int | None = None
    """Which of them this is, from 0."""
    kind: RunKind = "sweep"
    alert_on: Literal["alarms", "notes"] = "alarms"
    on_end: str | None = None
    inspect: Literal["auto", "off"] | None = None
    """Whether a leak is traced by itself. None is ``auto`` for a sweep, and ``off`` for a job."""
    reuse: str | None = None
    """The absolute path of an earlier run, whose candidates are not run again."""
    search: SearchName | None = None
    """None where ``trials``, ``budget_s`` and ``seed`` decide."""
    warm_start: tuple[str, ...] = ()
    """The absolute paths of the runs that the model starts from."""

    def __post_init__(self) -> None:
        if self.job and self.kind == "sweep":  # formats 1 and 2 did not store it
            force_setattr(self, "kind", "attached" if self.job.pid else "wrapped")

    @property
    def is_parent(self) -> bool:
        """Whether its folder holds a run folder for each part, and has no backend of its own."""
        return self.parts is not None and self.part is None

    @property
    def strategy(self) -> SearchName:
        is_sampled = (self.trials, self.budget_s, self.seed) != (None, None, None)
        return self.search or ("random" if is_sampled else "grid")

    @property
    def sample_seed(self) -> int | None:
        """None where workers list the grid in its own order."""
        return None if self.strategy == "grid" else self.seed or 0

    @property
    def part_kind(self) -> Literal["shard", "rank"]:
        return "rank" if self.job else "shard"


class Candidate(Value, frozen=True):
    """One config of one kernel on one shape. ``id`` is its position in the search order."""

    id: Whole
    kernel: str
    shape: dict[str, Any]
    config: dict[str, Any]


class Resources(Value, frozen=True):
    """What a compiled Triton kernel needs."""

    registers: Whole | None = None
    spill_bytes: Whole | None = None
    shared_bytes: Whole | None = None


class Footprint(Value, frozen=True):
    """A candidate's memory, above what its worker held before it.

    The GPU figures are of PyTorch's live tensors, but for what is left in its cache and outside it.
    A worker's ``first`` candidate also pays for whatever is imported or compiled only once.
    """

    left_bytes: Whole | None = None
    peak_bytes: Whole | None = None
    gpu_left_bytes: Whole | None = None
    gpu_peak_bytes: Whole | None = None
    gpu_peak_exact: bool | None = None
    first: bool = False
    gpu_cache_left_bytes: Whole | None = None
    gpu_outside_left_bytes: Whole | None = None
    trimmed_bytes: Whole | None = None
    """Freed heap that its worker then gave back, which is not counted as left."""


class TimedLaunch(Value, frozen=True):
    """A launch of a Triton function by a candidate. Only a spec's have the last three fields."""

    function: str
    code: str | None = None
    """A digest of its source."""
    device_name: str | None = None
    pre_hook: str | None = None
    as_python: dict[str, str | None] | None = None
    """The ``pre_hook``, and the values that JSON cannot hold. None for one that has no name."""
    arguments: dict[str, Any] | None = None
    grid: list[int] | None = None
    tuned: list[str] | None = None
    """The arguments that came from its autotuner's config."""


class Outcome(Value, frozen=True):
    """How a candidate ended. ``time_ms`` is a median and ``spread_ms`` an interquartile range."""

    status: Word
    """A ``Status``, or one of a later release."""
    time_ms: Real | None = None
    spread_ms: Real | None = None
    repeats: Whole | None = None
    cut_short: bool = False
    checked: bool = False
    compile_ms: Real | None = None
    flops: Real | None = None
    bytes: Real | None = None
    first_ms: Real | None = None
    """A finalist's time before the finals."""
    cross_checked: bool = False
    """It was ``checked`` against other configs, for want of a reference."""
    resources: Resources | None = None
    error: str | None = None
    signal: str | None = None
    stack: str | None = None
    stderr: str | None = None
    footprint: Footprint | None = None
    timed_by: Word | None = None
    output_class: Whole | None = None
    """With no reference: trials of one kernel and shape whose outputs look alike share a number."""
    output_sketch: str | None = None
    """What the outputs of that class look like. Only its first trial keeps this."""
    launches: list[TimedLaunch] | None = None
    objective: str | None = None
    """What another tuner ranked it by, if not its time. ``score`` is how much of that it has."""
    score: Real | None = None
    higher_is_better: bool | None = None


class Finalist(Value, frozen=True):
    """A candidate's second timing, or the error that took it out of the running."""

    id: Whole
    time_ms: Real | None = None
    spread_ms: Real | None = None
    repeats: Whole | None = None
    error: str | None = None
    timed_by: Word | None = None
    status: Word | None = None
    """How it failed. Format 3 and earlier may not say."""


class Ruling(Value, frozen=True):
    """What a cross-check made of one candidate, or of all that have one class of output.

    It found them right if ``checked`` and there is no ``error``, and wrong if there is one.
    """

    id: Whole | None = None
    output_class: Whole | None = None
    checked: bool = False
    error: str | None = None


class Gpu(Value, frozen=True):
    """A card, or a MIG slice of one. ``index`` is the card's, as its vendor's own tool counts."""

    uuid: str
    index: Whole
    name: str
    total_bytes: Whole | None = None
    vendor: Word = "nvidia"
    bus: str | None = None
    model_id: Whole | None = None
    hip_id: Whole | None = None
    hip_uuid: str | None = None
    parent: str | None = None
    slot: Whole | None = None
    unified: bool = False
    """It has no memory of its own, and uses the host's."""
    power_limit_w: Real | None = None
    visible: bool | None = None
    """Whether the run's environment lets it use this GPU. None where that cannot be told."""
    driver: str | None = None
    host: str | None = None
    """Set where several machines are read as one run."""


class Verdict(Value, frozen=True):
    """What one memory series looks like."""

    shape: str
    bytes_per_s: Real | None = None


class Forecast(Value, frozen=True):
    """Where a plotted curve is heading: the job's total, or a GPU's if ``gpu`` names one."""

    level_bytes: Real
    bytes_per_s: Real
    low_bytes_per_s: Real
    high_bytes_per_s: Real
    limit_bytes: Real
    gpu: str | None = None
    metric: Word | None = None
    """Set for a series that is not plotted. The figures are in its unit, which may be files."""

    def reached_in_s(self, bytes_per_s: float) -> float:
        return max(0.0, self.limit_bytes - self.level_bytes) / max(bytes_per_s, 1e-9)


class Setup(Value, frozen=True):
    """What a finding's advice may speak of. The defaults suit the findings of old runs."""

    has_workers: bool = True
    has_candidates: bool = True
    options: tuple[str, ...] = ()
    """Those that the run was given, such as ``--max-rss``."""

    def lacking(self, *options: str) -> str:
        """Of options with their values, those that the run was not given."""
        return " ".join(each for each in options if each.split()[0] not in self.options)


class Remedy(Value, frozen=True):
    """What a finding offers to do: restart workers (one, if it is named), and set limits."""

    restart: bool = False
    worker: Whole | None = None
    workers: int | None = None
    max_rss_bytes: Whole | None = None
    max_gpu_bytes: Whole | None = None
    restart_job: bool = False
