"""The Events and Output tabs."""

import itertools

from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QLineEdit, QPlainTextEdit

from gpumon.gui.kit.table import LiveTable
from gpumon.gui.kit.widgets import set_up_text_view
from gpumon.gui.model.run_model import RunModel
from gpumon.protocol.events import Notice, Output
from gpumon.state.run import RunState
from gpumon.units import format_clock
from gpumon.views import history, output, wording

_MAX_OUTPUT_LINES = 10_000


def _searched(notice: Notice) -> str:
    return f"{notice.kind} {wording.status_label(notice.kind)} {notice.message}".lower()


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
        notices = history.events(self._run.state)
        if stretch := self._run.stretch:
            notices = [each for each in notices if stretch[0] <= each.time_s <= stretch[1]]
        for word in self.filter.text().lower().split():
            notices = [each for each in notices if word in _searched(each)]
        return notices


class OutputTab(QPlainTextEdit):
    """It goes on from what it shows, unless the state was replaced."""

    def __init__(self, state: RunState, is_copy: bool = False) -> None:
        super().__init__()
        set_up_text_view(self, "", "Output")
        self.setMaximumBlockCount(_MAX_OUTPUT_LINES)
        self._state, self._is_copy = state, is_copy
        self._seen, self._gaps, self._end = 0, "", 0
        self.verticalScrollBar().rangeChanged.connect(self._keep_to_the_end)
        self._last: tuple[str, Output] | None = None

    def refresh(self) -> None:
        state = self._state
        outputs, count = state.log.outputs, state.log.output_count
        self.setPlaceholderText("" if outputs else output.why_empty(state, self._is_copy))
        first = len(outputs) - (count - self._seen)
        if count < self._seen or (first > 0 and outputs[first - 1] != self._last):
            self.clear()
            first, self._last, self._gaps = 0, None, ""
        self._seen, parts = count, []
        if outputs and state.request.kind == "attached" and self._gaps != output.gaps(state):
            self._gaps, self._last = output.gaps(state), None
            parts.append(f"\ngpumon: {self._gaps}")
        for who, piece in itertools.islice(outputs, max(0, first), None):
            start = f"\n{format_clock(piece.time_s)} {who}: "
            goes_on = self._last and self._last[0] == who and self._last[1].text[-1:] != "\n"
            parts += ["" if goes_on else start, start.join(piece.text.splitlines())]
            self._last = who, piece
        self._last = outputs[-1] if outputs else None
        if text := "".join(parts):
            self._append(text.removeprefix("\n") if self.document().isEmpty() else text)

    def _append(self, text: str) -> None:
        end = QTextCursor(self.document())
        end.movePosition(QTextCursor.MoveOperation.End)
        end.insertText("\n".join(text.split("\n")[-_MAX_OUTPUT_LINES:]))

    def _keep_to_the_end(self, _least: int, most: int) -> None:
        """Unless the user has scrolled away from it."""
        if self.verticalScrollBar().value() >= self._end:
            self.verticalScrollBar().setValue(most)
        self._end = most
