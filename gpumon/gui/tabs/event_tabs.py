"""The Events and Output tabs. Each goes on from what it shows, unless the state was replaced."""

import itertools

from PySide6.QtWidgets import QLineEdit, QPlainTextEdit

from gpumon.gui.kit import theme
from gpumon.gui.kit.table import Column, Table
from gpumon.gui.kit.widgets import set_up_text_view
from gpumon.protocol.events import Notice, Output
from gpumon.state.run import RunState
from gpumon.units import format_clock
from gpumon.views import wording

_BAD_KINDS = ("kill", "crash", "fail", "start_failed", "interrupt", "alert_failed")
_MAX_OUTPUT_LINES = 10_000
_COLUMNS: list[Column[Notice]] = [
    Column("At", lambda notice: format_clock(notice.time_s), lambda notice: notice.time_s),
    Column(
        "Kind",
        lambda notice: wording.status_label(notice.kind),
        tone=lambda notice: "bad" if notice.kind in _BAD_KINDS or notice.series else None,
    ),
    Column(
        "What happened",
        lambda notice: notice.message,
        swatch=lambda notice: theme.current().worker(notice.worker) if notice.worker else None,
    ),
]


class EventsTab(Table[Notice]):
    def __init__(self, state: RunState) -> None:
        super().__init__("Events", _COLUMNS, "")
        self._state = state
        self._stretch: tuple[float, float] | None = None
        self._seen = 0
        self._last: Notice | None = None
        self.filter = QLineEdit(placeholderText="Filter events", clearButtonEnabled=True)
        self.filter.setAccessibleName("Filter events")
        self.filter.setFixedWidth(220)
        self.filter.setProperty("look", "small")
        self.filter.textChanged.connect(self._refilter)

    def choose(self, stretch: tuple[float, float] | None) -> None:
        self._stretch, self._last = stretch, None

    def refresh(self) -> None:
        notices = self._state.log.notices
        if notices[self._seen - 1 : self._seen] == [self._last]:
            self.append(self._matching(notices[self._seen :]))
        else:
            is_narrowed = self._stretch or self.filter.text()
            self.when_empty = "No event matches." if is_narrowed else "No events."
            self.replace(self._matching(notices), identity=lambda notice: notice)
            if self._state.is_live and not is_narrowed and self.selected() is None:
                self.scrollToBottom()
        self._seen, self._last = len(notices), notices[-1] if notices else None

    def _refilter(self) -> None:
        self._last = None
        self.refresh()

    def _matching(self, notices: list[Notice]) -> list[Notice]:
        if stretch := self._stretch:
            notices = [each for each in notices if stretch[0] <= each.time_s <= stretch[1]]
        for word in self.filter.text().lower().split():
            notices = [each for each in notices if word in f"{each.kind} {each.message}".lower()]
        return notices


class OutputTab(QPlainTextEdit):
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
