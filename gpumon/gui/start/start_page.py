"""The first tab: New run, Attach, Open, this machine's GPUs, and the live and recent runs."""

import functools
from collections.abc import Callable

from PySide6.QtCore import QPoint, Qt, Signal
from PySide6.QtGui import QIcon, QKeySequence, QShortcut, QShowEvent
from PySide6.QtWidgets import QHBoxLayout, QLabel, QMenu, QToolButton, QVBoxLayout, QWidget

from gpumon.gui.kit import settings, theme
from gpumon.gui.kit.widgets import ElidedLabel, button, label, menu_text, tool_button, tooltip
from gpumon.gui.opening import short_name
from gpumon.gui.start.live_gpus import LiveGpus
from gpumon.gui.start.run_list import RunList
from gpumon.protocol.records import LIVE_STATES
from gpumon.units import format_size

_RECENT_SHOWN = 4
_NO_RUNS = (
    "No runs yet.\n\nNew run tunes a kernel, and Attach watches a job that is already running.\n"
    "Or drop a tuner's log, a memory CSV or a .gpumon archive here."
)


class StartPage(QWidget):
    open_asked = Signal(list)
    """Carries the names to read as one run."""
    each_asked = Signal(list)
    compare_asked = Signal(list)
    annotate_asked = Signal(str)
    delete_asked = Signal(list)
    """Carries a name and a place for each run."""
    selection_changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.new_run = button("New run", look="primary")
        self.attach = button("Attach…")
        self.attach.setToolTip("Watch a job that is already running")
        self.open = button("Open", look="menu")
        self.open.setToolTip("A log, an archive, a run's folder, or a run on another host")
        self.gpus = LiveGpus()
        self.runs = RunList(_NO_RUNS)
        self.runs.setSelectionMode(RunList.SelectionMode.ExtendedSelection)
        self.runs.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.total = ElidedLabel("muted")
        texts = {
            "open": "Open",
            "compare": "Compare",
            "annotate": "Name and note…",
            "delete": "Delete…",
        }
        self.buttons = {
            name: tool_button(text, functools.partial(self._perform, name))
            for name, text in texts.items()
        }
        self.buttons["open"].setAccessibleName("Open the selected runs")
        self.buttons["compare"].setToolTip("Select two runs, the second with Ctrl+click.")
        self.recent: list[QToolButton] = []
        self._recent_row = QWidget()
        self._lay_out()
        self.runs.activated.connect(lambda: self._perform("open"))
        self.runs.customContextMenuRequested.connect(self._offer)
        self.runs.selectionModel().selectionChanged.connect(self._refresh)
        self.runs.listed.connect(self._refresh)
        keys = QShortcut(QKeySequence.StandardKey.Delete, self.runs)
        keys.setContext(Qt.ShortcutContext.WidgetShortcut)
        keys.activated.connect(lambda: self._perform("delete"))
        self.setFocusProxy(self.new_run)
        self._refresh()

    def commands(self) -> dict[str, Callable[[], object]]:
        """What can be done with the selected runs."""
        runs = sorted(self.runs.all_selected(), key=lambda run: run.created_unix_s)
        places = [run.path for run in runs]
        found: dict[str, Callable[[], object]] = {}
        if 1 <= len(runs) <= 8:
            found["open"] = lambda: self.each_asked.emit(places)
        if len(runs) == 1:
            found["annotate"] = lambda: self.annotate_asked.emit(places[0])
        if len(runs) == 2:
            found["compare"] = lambda: self.compare_asked.emit(places)
        if runs and all(run.state not in LIVE_STATES for run in runs):
            found["delete"] = lambda: self.delete_asked.emit([(r.name, r.path) for r in runs])
        return found

    def list_recent(self) -> None:
        row, entries = self._recent_row.layout(), settings.recent()[:_RECENT_SHOWN]
        assert isinstance(row, QHBoxLayout)
        while self.recent:
            row.removeWidget(link := self.recent.pop())
            link.deleteLater()
        for names in entries:
            text = self.fontMetrics().elidedText(
                short_name(names), Qt.TextElideMode.ElideMiddle, 200
            )
            link = tool_button(menu_text(text), functools.partial(self.open_asked.emit, names))
            link.setProperty("look", "link")
            link.setToolTip(tooltip("\n".join(names)))
            self.recent.append(link)
            row.insertWidget(len(self.recent), link)
        self._recent_row.setVisible(bool(entries))

    def showEvent(self, event: QShowEvent) -> None:
        self.list_recent()

    def _lay_out(self) -> None:
        logo = QLabel()
        logo.setPixmap(QIcon(str(theme.RESOURCES / "icon.svg")).pixmap(64, 64))
        words = QVBoxLayout()
        words.setSpacing(0)
        words.addWidget(label("gpumon", "heading"))
        words.addWidget(label("Tune kernels, watch their memory, restart what leaks.", "muted"))
        top = QHBoxLayout()
        top.setSpacing(14)
        top.addWidget(logo)
        top.addLayout(words, 1)
        for each in (self.new_run, self.attach, self.open):
            each.setMinimumSize(110, 38)
            top.addWidget(each)
        heading = QHBoxLayout()
        heading.addWidget(label("Live and recent runs", "strong"))
        heading.addWidget(self.total, 1)
        for action in self.buttons.values():
            heading.addWidget(action)
        recent = QHBoxLayout(self._recent_row)
        recent.setContentsMargins(0, 2, 0, 0)
        recent.addWidget(label("Recently opened", "strong"))
        recent.addStretch()
        column = QWidget()
        column.setMaximumWidth(1080)
        inner = QVBoxLayout(column)
        inner.addLayout(top)
        inner.addSpacing(10)
        inner.addWidget(self.gpus)
        inner.addSpacing(8)
        inner.addLayout(heading)
        inner.addWidget(self.runs, 1)
        inner.addWidget(self._recent_row)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(24, 12, 24, 8)
        layout.addWidget(column)

    def _refresh(self) -> None:
        commands, runs = self.commands(), self.runs.rows
        for name, each in self.buttons.items():
            each.setEnabled(name in commands)
            each.setVisible(bool(runs))
        size = format_size(sum(run.size_bytes or 0 for run in runs))
        self.total.setText(f"{len(runs):,}, taking {size}" if runs else "")
        self.selection_changed.emit()

    def _perform(self, name: str) -> None:
        if command := self.commands().get(name):
            command()

    def _offer(self, position: QPoint) -> None:
        menu = QMenu(self)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        for each in self.buttons.values():
            menu.addAction(each.text(), each.click).setEnabled(each.isEnabled())
        menu.popup(self.runs.viewport().mapToGlobal(position))
