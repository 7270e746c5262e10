"""The tables behind the memory plots: causes, processes and GPUs."""

import itertools
from collections.abc import Callable

from gpumon.gui.kit import theme
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.gpu_table import GpuRow
from gpumon.gui.kit.table import Column, Row, Table
from gpumon.gui.model.run_model import RunModel
from gpumon.protocol import metrics
from gpumon.protocol.events import Trial
from gpumon.state.causes import Cause, Causes
from gpumon.state.processes import TOTAL, ProcessState, summed
from gpumon.state.run import RunState
from gpumon.units import format_size
from gpumon.views import wording

_MAX_ENDED = 500
_LONGEST_TRIAL_S = 3600
_NO_CAUSES = "What each kernel and value leaves behind will be here."


def _size(
    header: str, number: Callable[[Row], float | None], help: str = "", optional: bool = False
) -> Column[Row]:
    return Column(
        header, lambda row: format_size(number(row)), number, optional=optional, help=help
    )


class CausesTable(Table[Cause]):
    def __init__(self, model: RunModel) -> None:
        self._run = model
        self._counted: object = None
        self._most_left = self._most_peak = 1.0
        left = "RSS that a trial left behind, on average. A worker's first trial is left out"
        columns: list[Column[Cause]] = [
            Column("Kernel, or one of its values", lambda cause: cause.label),
            Column("Trials", lambda cause: f"{cause.trials:,}", lambda cause: cause.trials),
            Column(
                "Left by a trial",
                lambda cause: format_size(cause.left_bytes_per_trial),
                lambda cause: cause.left_bytes_per_trial,
                bar=lambda cause: (cause.left_bytes_per_trial or 0) / self._most_left,
                help=left,
            ),
            _size("Left in all", lambda cause: cause.left_bytes if cause.counted else None),
            Column(
                "Mean peak",
                lambda cause: format_size(cause.mean_peak_bytes),
                lambda cause: cause.mean_peak_bytes,
                bar=lambda cause: cause.mean_peak_bytes / self._most_peak,
                help="What a trial added to its worker at its height, on the host and the GPU",
            ),
            _size(
                "Highest peak", lambda cause: cause.peak_bytes, "The most RSS that a trial added"
            ),
            _size(
                "GPU left by a trial", lambda c: c.gpu_left_bytes_per_trial, "Live tensors", True
            ),
            _size("GPU peak", lambda cause: cause.gpu_peak_bytes, "Live tensors", True),
            Column("", lambda cause: ""),
        ]
        super().__init__("Causes", columns, _NO_CAUSES)

    def choose(self, stretch: tuple[float, float] | None) -> None:
        self._counted = None

    def refresh(self) -> None:
        state, stretch, source = self._run.state, self._run.stretch, self._run.source
        is_past = stretch is not None and stretch[1] < state.time_s
        if self._counted == (wanted := (stretch, is_past or state.done)):
            return
        self._counted = wanted

        def during(trial: Trial, began_s: float) -> bool:
            return stretch is not None and trial.time_s >= stretch[0] and began_s <= stretch[1]

        def count(numbers: range | None) -> Causes:
            from gpumon.runlog.past.trial_table import ran_during, to_trials

            assert stretch
            causes = Causes()
            for table in itertools.takewhile(
                lambda _: self._counted is wanted, source.trial_tables(numbers)
            ):
                causes.add(to_trials(ran_during(table, *stretch)))
            return causes

        if stretch is None:
            self._list(state.trials.causes(), wanted)
        elif not state.trials.forgotten or stretch[0] > state.curves.thinned_until_s:
            pairs = zip(state.trials.latest, state.trials.starts_s, strict=True)
            self._list(Causes().add(pair[0] for pair in pairs if during(*pair)), wanted)
        else:
            self._list(Causes(), wanted, "Reading the trials of this stretch…")
            # A trial that began in the stretch may end well after it.
            numbers = self._run.numbers_around(
                stretch[0], stretch[1] - stretch[0] + _LONGEST_TRIAL_S
            )
            in_background(
                self,
                lambda: count(numbers),
                lambda causes: self._list(causes, wanted),
                self._run.failed.emit,
                lambda _: None,
            )

    def _list(self, causes: Causes, wanted: object, when_empty: str = _NO_CAUSES) -> None:
        if wanted is self._counted:
            ranked, self.when_empty = causes.ranked(), when_empty
            self._most_left = max([1, *(cause.left_bytes_per_trial or 0 for cause in ranked)])
            self._most_peak = max([1, *(cause.mean_peak_bytes for cause in ranked)])
            self.replace(ranked, identity=lambda cause: cause.label)


def _allocator(header: str, metric: str) -> Column[ProcessState]:
    def number(process: ProcessState) -> float | None:
        return summed(list(process.allocators.values())).get(metric)

    def text(process: ProcessState) -> str:
        value = number(process)
        return format_size(value) if value is None or "bytes" in metric else f"{value:,.0f}"

    return Column(header, text, number, optional=True, help="Of PyTorch's allocator")


def process_table() -> Table[ProcessState]:
    columns: list[Column[ProcessState]] = [
        Column(
            "Process",
            lambda each: each.series if each.number else each.name,
            swatch=lambda each: theme.current().process(
                TOTAL if each.source == metrics.JOB else each.series
            ),
        ),
        Column("Role", lambda each: each.role if each.pid else "", tone=lambda each: "muted"),
        Column("PID", lambda each: str(each.pid or ""), lambda each: each.pid),
        _size("Memory", lambda each: each.rss_bytes, "RSS. The total is PSS"),
        _size("Peak", lambda each: each.peak_rss_bytes),
        Column(
            "CPU",
            lambda each: (
                "–" if each.cpu_percent is None or not each.alive else f"{each.cpu_percent:.0f}%"
            ),
            lambda each: each.cpu_percent,
            optional=True,
            help="100% is one core",
        ),
        _size("GPU", lambda each: each.gpu_bytes, "The driver's figure", optional=True),
        _allocator("Allocated", metrics.ALLOCATED),
        _allocator("Active", metrics.ACTIVE),
        _allocator("Reserved", metrics.RESERVED),
        _allocator("Fragments", metrics.INACTIVE_SPLIT),
        _allocator("Retries", metrics.RETRIES),
        _allocator("OOMs", metrics.OOMS),
        Column(
            "Trend",
            wording.process_trend,
            tone=lambda each: "bad" if each.leaks else "muted",
        ),
    ]
    return Table("Processes", columns, "No processes.")


def process_rows(state: RunState) -> list[ProcessState]:
    """The total, then the living, or for a run that has ended, the last of its processes."""
    total = ProcessState(metrics.JOB, 0, "helper", TOTAL, rss_bytes=state.host.total_bytes)
    total.peak_rss_bytes = state.host.peak_total_bytes
    total.verdict = state.verdicts.get((metrics.PSS, metrics.JOB))
    shown = (
        state.processes.alive.values()
        if state.is_live
        else list(state.processes.known.values())[-_MAX_ENDED:]
    )
    order = {"main": -1, "worker": 0, "spare": 1, "compiler": 2, "backend": 3}
    return [total, *sorted(shown, key=lambda each: (order.get(each.role, 4), each.number or 0))]


def gpu_rows(state: RunState) -> list[GpuRow]:
    allocators = state.processes.allocators()
    return [
        GpuRow(
            state.gpus.label(uuid),
            gpu,
            state.gpus.latest.get(uuid, {}),
            allocators.get(uuid, {}),
            state.verdicts.get((metrics.GPU_USED, uuid)),
        )
        for uuid, gpu in state.gpus.cards.items()
    ]
