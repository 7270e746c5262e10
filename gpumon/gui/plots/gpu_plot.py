"""GPU memory: a line for each GPU, or one GPU or worker with PyTorch's allocator under it."""

import numpy as np

from gpumon.gui.kit import theme
from gpumon.gui.kit.widgets import small_choice
from gpumon.gui.plots.memory_plot import MemoryPlot, PlotLine
from gpumon.gui.plots.plot import Entry
from gpumon.gui.plots.plot_items import Band
from gpumon.gui.plots.reduce import visible_curve
from gpumon.protocol import metrics
from gpumon.state.run import RunState
from gpumon.state.series import Series
from gpumon.units import MIB, format_size
from gpumon.views.colours import SEATS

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
        self.bands = {top: self.add(Band(), z=-90 - n) for n, top in enumerate(_BANDS)}
        self.focus = small_choice("What the GPU plot shows", self._on_chosen)
        self.focus.hide()
        self.header.addWidget(self.focus)
        self._is_chosen = False
        self._choices: dict[str, str] = {}
        self._tops: dict[str, Series] = {}
        self._notes: list[Entry] = []

    def draw(self, state: RunState, start_s: float, end_s: float) -> None:
        super().draw(state, start_s, end_s)
        self._offer_choices(state)
        key = self.focus.currentData() or _ALL
        gpus = [uuid for uuid in self._choices if uuid in state.gpus.cards and key in (uuid, _ALL)]
        # The others are there to be chosen, but a job that may not use them is not about them.
        gpus = [uuid for uuid in gpus if state.gpus.cards[uuid].visible is not False] or gpus
        used = state.curves.of(metrics.GPU_USED)
        lines = [self._line_of(state, uuid, len(gpus)) for uuid in gpus if uuid in used]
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

    def _line_of(self, state: RunState, uuid: str, count: int) -> PlotLine:
        gpu, label = state.gpus.cards[uuid], state.gpus.label(uuid)
        total = f" of {format_size(gpu.total_bytes)}" if gpu.total_bytes else ""
        if count == 1 and state.curves.allocator(uuid):
            label = "Used"  # the selector names it, and the bands need the room
        elif count <= _NAMED_UP_TO:
            label += f": {gpu.name}"
        return PlotLine(
            label,
            theme.current().nth(list(state.gpus.cards).index(uuid)),
            state.curves.of(metrics.GPU_USED)[uuid],
            total if count <= _NAMED_UP_TO else "",
            f"{count} GPUs" if count > _LISTED_UP_TO else "",
        )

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
            key = used[0] if len(used) == 1 else _ALL
        self.focus.setCurrentIndex(max(0, self.focus.findData(key)))

    def _on_chosen(self) -> None:
        self._is_chosen = True
        self.changed.emit()

    def _draw_bands(self, start_s: float, end_s: float) -> float:
        highest, pixels = 0.0, max(100, int(self.view.width()))
        for (top, band), colour in zip(self.bands.items(), theme.current().bands, strict=True):
            band.setVisible(len(self._tops) > 1)
            if len(self._tops) == 1:
                continue
            times_s, values = visible_curve(self._tops.get(top, Series()), start_s, end_s, pixels)
            if len(values) > pixels:  # pairs of a pixel's least and greatest
                times_s, values = times_s[1::2], values[1::2]
            band.set_data(times_s, values, colour)
            highest = max(highest, float(np.fmax.reduce(values, initial=0)))
        return highest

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
