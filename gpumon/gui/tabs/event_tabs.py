"""The Events and Output tabs."""

import itertools

from PySide6.QtWidgets import QLineEdit, QPlainTextEdit

from gpumon.gui.kit.table import LiveTable
from gpumon.gui.kit.widgets import set_up_text_view
from gpumon.gui.model.run_model import RunModel
from gpumon.protocol.events import Notice, Output
from gpumon.state.run import RunState
from gpumon.units import format_clock
from gpumon.views import history

_MAX_OUTPUT_LINES = 10_000


class EventsTab(LiveTable[Notice]):
    def __init__(self, model: RunModel) -> None:
        super().__init__("Events", history.EVENTS, "", self._matching)
        self._run = model
        self.filter = QLineEdit(placeholderText="Filter events", clearButtonEnabled=True)
        self.filter.setAccessibleName("Filter events")
        self.filter.setFixedWidth(220)
        self.filter.setProperty("look", "small")
        self.filter.textChanged.connect(self.refresh)

    def refresh(self) -> None:
        is_narrowed = self._run.stretch or self.filter.text()
        self.when_empty = "No event matches." if is_narrowed else "No events."
        self.follows = self._run.state.is_live
        super().refresh()

    def _matching(self) -> list[Notice]:
        notices = list(self._run.state.log.notices)
        if stretch := self._run.stretch:
            notices = [each for each in notices if stretch[0] <= each.time_s <= stretch[1]]
        for word in self.filter.text().lower().split():
            notices = [each for each in notices if word in f"{each.kind} {each.message}".lower()]
        return notices


class OutputTab(QPlainTextEdit):
    """It goes on from what it shows, unless the state was replaced."""

    def __init__(self, state: RunState) -> None:
        super().__init__()
        set_up_text_view(self, "What the job prints will be here.", "Output")
        self.setMaximumBlockCount(_MAX_OUTPUT_LINES)
        self._state = state
        self._seen = 0
        self._last: tuple[str, Output] | None = None

    def refresh(self) -> None:
        outputs, count = self._state.log.outputs, self._state.log.output_count
        if not self._state.is_live:
            self.setPlaceholderText("Nothing was printed.")
        first = len(outputs) - (count - self._seen)
        if count < self._seen or (first > 0 and outputs[first - 1] != self._last):
            self.clear()
            first = 0
        self._seen, self._last = count, outputs[-1] if outputs else None
        lines = [
            f"{format_clock(output.time_s)} {who}: {line}"
            for who, output in itertools.islice(outputs, max(0, first), None)
            for line in output.text.splitlines()
        ]
        if lines:
            self.appendPlainText("\n".join(lines[-_MAX_OUTPUT_LINES:]))
