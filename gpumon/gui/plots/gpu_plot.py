"""GPU memory: a line for each GPU, or one GPU or worker with PyTorch's allocator under it."""

import numpy as np

from gpumon.gui.kit import theme
from gpumon.gui.kit.widgets import small_choice
from gpumon.gui.plots.memory_plot import MemoryPlot, PlotLine
from gpumon.gui.plots.plot import Entry
from gpumon.gui.plots.raster import AreaRaster
from gpumon.gui.plots.reduce import column_spans
from gpumon.protocol import metrics
from gpumon.state.run import RunState
from gpumon.state.series import Series
from gpumon.units import MIB, format_size
from gpumon.views.colours import SEATS
from gpumon.views.gpus import leaks as leaks_of

_ALL = ""
_NAMED_UP_TO, _LISTED_UP_TO = 2, 16
_DRIVER = "driver"
_NO_GPU = "No GPU was found on this machine."
_BANDS = {
    metrics.ALLOCATED: "Tensors",
    metrics.ACTIVE: "Waiting",
    metrics.RESERVED: "Cache",
    _DRIVER: "Outside",
}
"""From the bottom up: each band's top, and its name."""
_HELP = (
    "Tensors are live. Waiting blocks were freed, and wait for another stream. Cache is free for "
    "PyTorch alone. Outside is the job's memory beyond the allocator: contexts, kernels, libraries."
)


class GpuPlot(MemoryPlot):
    def __init__(self) -> None:
        super().__init__("GPU memory", labelled_marks=False)
        self.title.setToolTip(_HELP)
        self.canvas.hide()
        self.bands = self.add(AreaRaster(), z=-900)
        self.focus = small_choice("What the GPU plot shows", self._on_chosen)
        self.focus.hide()
        self.header.addWidget(self.focus)
        self._is_chosen = False
        self._choices: dict[str, str] = {}
        self._tops: dict[str, Series] = {}
        self._notes: list[Entry] = []

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        if not (
            state.gpus.cards or any(map(state.curves.of, (metrics.GPU_USED, metrics.ALLOCATED)))
        ):
            self._notes = [(None, self._note(state, _ALL, has_data=False))]
            self._update_legend()
            return
        self._offer_choices(state)
        key = self.focus.currentData() or _ALL
        gpus = [uuid for uuid in self._choices if uuid in state.gpus.cards and key in (uuid, _ALL)]
        # The others are there to be chosen, but a job that may not use them is not about them.
        gpus = [uuid for uuid in gpus if state.gpus.cards[uuid].visible is not False] or gpus
        lines = self._lines_of(state, gpus)
        job = state.curves.get(metrics.GPU_JOB, key)
        if job.values and (key not in state.gpus.cards or any(job.values)):
            name = "This job" if key in state.gpus.cards else key
            lines.append(PlotLine(name, theme.current().text, job))
        self._tops = {**state.curves.allocator(key), _DRIVER: job}
        highest = max(self._draw_lines(lines, start_s, end_s), self._draw_bands(start_s, end_s))
        total_bytes = state.gpus.cards[key].total_bytes if key in state.gpus.cards else None
        highest = max(highest, self._draw_outlook(state, gpus, total_bytes, end_s), 64 * MIB)
        has_data = any(line.series.values for line in lines) or len(self._tops) > 1
        self.canvas.setVisible(has_data)
        note = self._note(state, key, has_data)
        self._notes = [(None, note)] if note else []
        self._update_legend()
        self._reach(highest * 1.08)

    def _lines_of(self, state: RunState, uuids: list[str]) -> list[PlotLine]:
        """Among many, only a GPU that leaks has a colour, and it is in front."""
        colours, used, count = theme.current(), state.curves.of(metrics.GPU_USED), len(uuids)
        leaks = {uuid: each for uuid, each in leaks_of(state).items() if uuid in uuids}
        rest, lines = count - len(leaks), []
        is_rest_grouped = rest > (_NAMED_UP_TO if leaks else _LISTED_UP_TO)
        for uuid in filter(used.__contains__, dict.fromkeys((*leaks, *uuids))):
            gpu, label = state.gpus.cards[uuid], state.gpus.label(uuid)
            colour, suffix, group = colours.nth(list(state.gpus.cards).index(uuid)), "", ""
            if count == 1 and state.curves.allocator(uuid):
                label = "Used"  # the selector names it, and the bands need the room
            elif count <= _NAMED_UP_TO:
                label += f": {gpu.name}"
            if gpu.total_bytes and count <= _NAMED_UP_TO:
                suffix = f" of {format_size(gpu.total_bytes)}"
            if uuid in leaks and count > 1:
                suffix += f", {leaks[uuid].words}"
                colour = colours.bad if len(leaks) == 1 else colour
            elif is_rest_grouped:
                group = f"{rest} other GPUs" if leaks else f"{rest} GPUs"
                colour = colours.field if leaks else colour
            lines.append(PlotLine(label, colour, used[uuid], suffix, group))
        return lines

    def _offer_choices(self, state: RunState) -> None:
        bands = state.curves.of(metrics.ALLOCATED)
        unknown = [key for key in bands if key not in state.gpus.cards and key not in SEATS]
        choices = {uuid: state.gpus.label(uuid) for uuid in (*state.gpus.cards, *unknown)}
        choices = {_ALL: "All GPUs", **choices} if len(choices) > 1 else choices
        choices |= {seat: seat for seat in SEATS if seat in bands}
        key = self.focus.currentData()
        if choices != self._choices:
            self._choices = choices
            self.focus.clear()
            for each, text in choices.items():
                self.focus.addItem(text, each)
            self.focus.setVisible(len(choices) > 1)
        if not self._is_chosen:  # a job on one GPU is best shown there, with its bands
            used = [uuid for uuid in bands if uuid in choices and uuid not in SEATS]
            key = used[0] if len(used) == 1 == len({*used, *leaks_of(state)}) else _ALL
        self.focus.setCurrentIndex(max(0, self.focus.findData(key)))

    def _on_chosen(self) -> None:
        self._is_chosen = True
        self.changed.emit()

    def _draw_bands(self, start_s: float, end_s: float) -> float:
        edges_s = self._column_edges(start_s, end_s)
        curves = [self._tops[top] for top in _BANDS] if len(self._tops) > 1 else []
        tops = [column_spans(series, edges_s)[1] for series in curves]
        self.bands.set_areas(tops, theme.current().bands)
        return float(np.fmax.reduce(self.bands.tops, axis=None, initial=0))

    def _entries(self) -> list[Entry]:
        entries, below = [], 0.0
        for (top, name), colour in zip(_BANDS.items(), theme.current().bands, strict=True):
            if len(self._tops) > 1 and self._tops[top].values:
                value = self.value_of(self._tops[top])
                size = "" if value is None else f"  {format_size(max(0, value - below))}"
                entries.append((colour, name + size))
                below = value or 0
        lines = super()._entries()
        return [*self._notes, *lines[:1], *entries, *lines[1:]]

    def _note(self, state: RunState, key: str, has_data: bool) -> str:
        found = state.gpus.found
        if found is None:
            return "" if has_data else "Looking for GPUs…" if state.is_live else "Not recorded"
        if found.problem:
            return found.problem[:90]
        if key in state.gpus.cards and state.gpus.cards[key].unified:
            return "It shares the host's memory, which is plotted above."
        if has_data:
            return ""
        return "The driver does not report it." if found.gpus else _NO_GPU
