"""The first tab: New run, Attach, Open, this machine's GPUs, and the live and recent runs."""

import functools
from collections.abc import Container

from PySide6.QtCore import QPoint, Qt, Signal
from PySide6.QtGui import QIcon, QKeySequence, QShortcut, QShowEvent
from PySide6.QtWidgets import QLabel, QMenu, QToolButton, QWidget

from gpumon.gui.kit import settings, theme
from gpumon.gui.kit.layouts import Spring, hbox, vbox
from gpumon.gui.kit.widgets import ElidedLabel, button, label, menu_text, tool_button, tooltip
from gpumon.gui.opening import short_name
from gpumon.gui.start.live_gpus import LiveGpus
from gpumon.gui.start.run_list import RunList
from gpumon.units import format_size

_RECENT_SHOWN = 4
_VERBS = {"open": "Open", "compare": "Compare", "annotate": "Name and note…", "delete": "Delete…"}
_NO_RUNS = (
    "No runs yet.\n\nNew run tunes a kernel, and Attach watches a job that is already running.\n"
    "Or drop a tuner's log, a memory CSV or a .gpumon archive here."
)


class StartPage(QWidget):
    chosen = Signal(str)
    """Carries the name of one of the window's commands."""
    recent_chosen = Signal(list)
    """Carries the names to read as one run."""
    selection_changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.new_run = button("New run", lambda: self.chosen.emit("new_run"), "primary")
        self.attach = button("Attach…", lambda: self.chosen.emit("attach"))
        self.attach.setToolTip("Watch a job that is already running")
        self.open = button("Open", look="menu")
        self.open.setToolTip("A log, an archive, a run's folder, or a run on another host")
        self.gpus = LiveGpus(self)
        self.runs = RunList(_NO_RUNS)
        self.runs.setSelectionMode(RunList.SelectionMode.ExtendedSelection)
        self.runs.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.total = ElidedLabel("muted")
        self.buttons = {
            name: tool_button(text, functools.partial(self.chosen.emit, name))
            for name, text in _VERBS.items()
        }
        self.buttons["open"].setAccessibleName("Open the selected runs")
        self.buttons["compare"].setToolTip("Select two runs, the second with Ctrl+click.")
        self.recent: list[QToolButton] = []
        self._recent_row = QWidget()
        self._lay_out()
        self.runs.activated.connect(lambda: self.chosen.emit("open"))
        self.runs.customContextMenuRequested.connect(self._offer)
        self.runs.selectionModel().selectionChanged.connect(self.selection_changed)
        self.runs.listed.connect(self._refresh)
        keys = QShortcut(QKeySequence.StandardKey.Delete, self.runs)
        keys.setContext(Qt.ShortcutContext.WidgetShortcut)
        keys.activated.connect(lambda: self.chosen.emit("delete"))
        self.setFocusProxy(self.new_run)
        self._refresh()

    def enable(self, commands: Container[str]) -> None:
        for name, each in self.buttons.items():
            each.setEnabled(name in commands)

    def list_recent(self) -> None:
        entries = settings.recent()[:_RECENT_SHOWN]
        while self.recent:
            self._links.removeWidget(link := self.recent.pop())
            link.deleteLater()
        for names in entries:
            text = self.fontMetrics().elidedText(
                short_name(names), Qt.TextElideMode.ElideMiddle, 200
            )
            link = tool_button(menu_text(text), functools.partial(self.recent_chosen.emit, names))
            link.setProperty("look", "link")
            link.setToolTip(tooltip("\n".join(names)))
            self.recent.append(link)
            self._links.insertWidget(len(self.recent), link)
        self._recent_row.setVisible(bool(entries))

    def showEvent(self, event: QShowEvent) -> None:
        self.list_recent()

    def _lay_out(self) -> None:
        logo = QLabel()
        logo.setPixmap(QIcon(str(theme.RESOURCES / "icon.svg")).pixmap(64, 64))
        motto = label("Tune kernels, watch their memory, restart what leaks.", "muted")
        words = vbox(label("gpumon", "heading"), motto, spacing=0)
        top = hbox(logo, words, self.new_run, self.attach, self.open, grow=words, spacing=14)
        for each in (self.new_run, self.attach, self.open):
            each.setMinimumSize(110, 38)
        title = label("Live and recent runs", "strong")
        heading = hbox(title, self.total, *self.buttons.values(), grow=self.total)
        caption = label("Recently opened", "strong")
        self._links = hbox(caption, Spring(), of=self._recent_row, margins=(0, 2, 0, 0))
        column = QWidget(maximumWidth=1400)
        vbox(top, 10, self.gpus, 8, heading, self.runs, self._recent_row, of=column, grow=self.runs)
        hbox(column, of=self, margins=(24, 12, 24, 8))

    def _refresh(self) -> None:
        runs = self.runs.rows
        for each in self.buttons.values():
            each.setVisible(bool(runs))
        size = format_size(sum(run.size_bytes or 0 for run in runs))
        self.total.setText(f"{len(runs):,}, taking {size}" if runs else "")
        self.selection_changed.emit()

    def _offer(self, position: QPoint) -> None:
        menu = QMenu(self)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        for each in self.buttons.values():
            menu.addAction(each.text(), each.click).setEnabled(each.isEnabled())
        menu.popup(self.runs.viewport().mapToGlobal(position))
