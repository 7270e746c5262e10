"""A run's tabs. Each answers one question, on one page or a few."""

import json
from dataclasses import replace
from typing import Protocol, cast

from PySide6.QtCore import QEvent, QModelIndex, Qt, Signal
from PySide6.QtWidgets import QApplication, QSplitter, QStackedWidget, QTabBar, QWidget

from gpumon.gui.kit.layouts import FLUSH, Spring, hbox, vbox
from gpumon.gui.kit.steady import Steady
from gpumon.gui.kit.table import LiveTable
from gpumon.gui.kit.widgets import first_control, label, tool_button
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.tabs.about_tab import AboutTab
from gpumon.gui.tabs.event_tabs import EventsTab, OutputTab
from gpumon.gui.tabs.findings_view import FindingsTab
from gpumon.gui.tabs.gpus_tab import GpusTab
from gpumon.gui.tabs.memory_tab import MemoryTab
from gpumon.gui.tabs.parameters_tab import ParametersTab
from gpumon.gui.tabs.shards_tab import ShardsTab
from gpumon.gui.tabs.steps_tab import StepsTab
from gpumon.gui.tabs.summary_tab import SummaryTab
from gpumon.gui.tabs.trials_tab import TrialsTab
from gpumon.units import format_clock
from gpumon.views import history, memory, parts, winners
from gpumon.views.report import winner_row
from gpumon.views.snippets import triton_configs

TABS = {
    "Summary": ("Summary",),
    "Timeline": ("Steps", "Shards"),
    "GPUs": ("GPUs",),
    "Trials": ("Trials", "Best", "Parameters"),
    "Memory": ("Memory", "Processes"),
    "Log": ("Events", "Findings", "Output", "About"),
}
"""The pages of each. The timeline's are under its plots."""
_TITLES = {"Trials": "All trials", "Best": "Winners", "Memory": "Leaks"}


class _Page(Protocol):
    def refresh(self) -> None: ...


def _bar(name: str, count: int, look: str = "") -> QTabBar:
    made = QTabBar(drawBase=False, expanding=False, usesScrollButtons=False)
    made.setAccessibleName(name)
    made.setProperty("look", look)
    for _ in range(count):
        made.addTab(name)
    return made


def _fill(bar: QTabBar, texts: list[str | None], current: int) -> None:
    """A tab with no text is hidden. Only changes are made, since each repaints the window."""
    bar.blockSignals(True)
    for index, text in enumerate(texts):
        if text and bar.tabText(index) != text:
            bar.setTabText(index, text)
        if bar.isTabVisible(index) != bool(text):
            bar.setTabVisible(index, bool(text))
    bar.setCurrentIndex(current)
    bar.blockSignals(False)


class Results(QWidget):
    stretch_cleared = Signal()
    moment_chosen = Signal(float)

    def __init__(self, model: RunModel, plots: QWidget, parent: QWidget) -> None:
        super().__init__(parent)
        self._plots = plots
        self._model = model
        origin, state = model.source.origin, model.state
        self.summary = SummaryTab(model)
        self.best = LiveTable(
            "Best",
            [*winners.COLUMNS, replace(winners.VERDICT, text=winners.Best.verdict_and_ties)],
            "The best config of each kernel and shape will be here.",
            lambda: winners.rows(origin, state),
            lambda best: best.group.key,
        )
        self.best.wrapped = [each.header for each in self.best.columns].index("Best config")
        self.trials = TrialsTab(model)
        self.steps = StepsTab(state)
        self.findings = FindingsTab(model)
        self.memory = MemoryTab(model)
        self.parameters = ParametersTab(model)
        self.parameters.trial_clicked.connect(self.show_trial)
        self.processes = LiveTable(
            "Processes",
            memory.PROCESSES,
            "No processes.",
            lambda: memory.process_rows(state),
            lambda process: process.source,
        )
        self.gpus = GpusTab(model)
        self.shards = ShardsTab(model)
        self.events = EventsTab(model)
        self.output = OutputTab(state, model.source.is_copy)
        self.about = AboutTab(model)
        self.pages: dict[str, QWidget] = {
            "Summary": self.summary,
            "Shards": self.shards,
            "Best": self.best,
            "Trials": self.trials,
            "Parameters": self.parameters,
            "Steps": self.steps,
            "Findings": self.findings,
            "Memory": self.memory,
            "Processes": self.processes,
            "GPUs": self.gpus,
            "Events": self.events,
            "Output": self.output,
            "About": self.about,
        }
        self.tab, self._is_untouched = "Timeline", True
        self._last_pages: dict[str, str] = {}
        self._picked: str | None = None
        """The page under the plots that lists what was chosen on them."""
        self._offered: list[str] = []
        self.stretch_button = tool_button("", self.stretch_cleared.emit)
        self.stretch_button.setAccessibleName("Clear the selection")
        self.stretch_button.setToolTip("Only this stretch is listed. Press to list the whole run.")
        self.left_out = label("Not all listed", "muted")
        self.copy_buttons = [
            tool_button("Copy as triton.Config", self._copy_triton),
            tool_button("Copy as JSON", self._copy_json),
        ]
        self._tools: dict[QWidget, QWidget] = {
            **dict.fromkeys(self.copy_buttons, self.best),
            self.trials.filter: self.trials,
            self.events.filter: self.events,
            **dict.fromkeys((self.memory.copy, self.memory.inspect), self.memory),
            tool_button("Copy", self.about.copy): self.about,
        }
        """Each with the page that it is shown for."""
        self.close_button = tool_button("Hide the list", self._close_picked)
        self._lay_out()
        self._steadies = Steady(self.tab_bar), Steady(self.page_bar)
        self.tab_bar.currentChanged.connect(lambda index: self._turn_to([*TABS][index]))
        self.page_bar.currentChanged.connect(self._on_page_chosen)
        self.summary.moment_chosen.connect(self.moment_chosen)
        self.summary.trial_chosen.connect(self.show_trial)
        self.summary.page_asked.connect(self.show_page)
        self.memory.topics.clicked.connect(self.refresh)
        self.events.activated.connect(self._show_event)
        self.findings.table.activated.connect(self._show_finding)
        self.best.activated.connect(self._show_winner)

    def _lay_out(self) -> None:
        self.tab_bar = _bar("This run", len(TABS))
        self.page_bar = _bar("Pages", max(map(len, TABS.values())), "pages")
        self.splitter = QSplitter(Qt.Orientation.Vertical, self, childrenCollapsible=False)
        self.splitter.setHandleWidth(6)
        self.splitter.addWidget(self._plots)
        self._lower = QWidget(self.splitter)
        self._row, self._stack = QWidget(self._lower), QStackedWidget(self._lower)
        for page in self.pages.values():
            self._stack.addWidget(page)
        tools = (self.left_out, *self._tools, self.close_button)
        hbox(self.page_bar, Spring(1), *tools, of=self._row, margins=FLUSH)
        self._row.setFixedHeight(self.trials.filter.sizeHint().height() + 4)
        vbox(self._row, self._stack, of=self._lower, spacing=4, margins=FLUSH)
        top = hbox(self.tab_bar, Spring(1), self.stretch_button)
        vbox(top, self.splitter, of=self, grow=self.splitter, spacing=6, margins=FLUSH)

    def tab_order(self) -> list[QWidget]:
        return [self.page_bar, *self._tools, self.close_button]

    def offered(self) -> list[str]:
        """The tabs and pages that this run has something for."""
        return [*dict.fromkeys([*filter(self._has_tab, TABS), *self._offered])]

    def currentWidget(self) -> QWidget | None:
        """None while the plots are alone."""
        return self.pages.get(self._page_name() or "")

    def setCurrentWidget(self, page: QWidget) -> None:
        name = next(name for name, each in self.pages.items() if each is page)
        tab = next(tab for tab, names in TABS.items() if name in names)
        self._last_pages[tab] = name
        self._turn_to(tab)

    def show_page(self, name: str) -> None:
        """Or a tab."""
        if page := self.pages.get(name):
            self.setCurrentWidget(page)
        else:
            self._turn_to(name)
        pane = self._plots if name == "Timeline" else self.currentWidget() or self._plots
        (first_control(pane) or pane).setFocus(Qt.FocusReason.ShortcutFocusReason)

    def begin_filter(self) -> None:
        has_trials = "Trials" in self._offered and self.currentWidget() is not self.events
        page = self.trials if has_trials else self.events
        if self.currentWidget() is not page:
            self.setCurrentWidget(page)
        page.filter.setFocus(Qt.FocusReason.ShortcutFocusReason)

    def show_trial(self, number: int) -> None:
        self.stretch_cleared.emit()
        if self.tab == "Timeline":
            self._pick("Trials")
        else:
            self.setCurrentWidget(self.trials)
        for _ in range(2):  # a table that has just appeared needs its size, to scroll to the row
            QApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)
        self.trials.select(number)

    def show_stretch(self, stretch: tuple[float, float] | None) -> None:
        if stretch:
            self.stretch_button.setText(f"{' to '.join(map(format_clock, stretch))}  ×")
        self._pick(stretch and ("Trials" if self._model.state.done else "Events"))
        self.trials.list_trials()  # at once, even while a live run rests between listings

    def refresh(self) -> None:
        """Only the page in view is brought up to date."""
        self._refresh_tabs()
        page, state = self.currentWidget(), self._model.state
        is_narrowed = self.tab == "Timeline" or page in self._narrowed()
        self.stretch_button.setVisible(bool(self._model.stretch) and is_narrowed)
        self._plots.setVisible(self.tab == "Timeline")
        self._lower.setVisible(page is not None)
        if page is None:
            return
        self._stack.setCurrentWidget(page)
        self._row.setVisible(len(TABS[self.tab]) > 1)
        self.close_button.setVisible(self.tab == "Timeline" and bool(self._picked))
        for tool, its_page in self._tools.items():
            tool.setVisible(page is its_page)
        cast("_Page", page).refresh()
        for copy_button in self.copy_buttons:
            copy_button.setEnabled(any(best.winner for best in self.best.rows))
        note = ""
        if page is self.events:
            note = history.events_left_out(state, len(state.log.notices))
        elif page is self.processes and not state.is_live:
            note = memory.processes_left_out(state, len(self.processes.rows) - 1)
        self.left_out.setToolTip(note)
        self.left_out.setVisible(bool(note))

    def _narrowed(self) -> list[QWidget]:
        pages: list[QWidget] = [self.trials, self.parameters, self.events]
        return [*pages, self.memory] if self.memory.shows_causes else pages

    def _turn_to(self, tab: str) -> None:
        self.tab, self._is_untouched = tab, False
        self.refresh()

    def _pick(self, page: str | None) -> None:
        self._picked, self._is_untouched = page, False
        self.refresh()

    def _close_picked(self) -> None:
        self._model.select_trial(None)
        self.stretch_cleared.emit()

    def _on_page_chosen(self, index: int) -> None:
        self._last_pages[self.tab] = self._pages_of(self.tab)[index]
        self._turn_to(self.tab)

    def _has_tab(self, tab: str) -> bool:
        return tab == "Timeline" or bool(self._pages_of(tab))

    def _pages_of(self, tab: str) -> list[str]:
        if tab == "Timeline" and self._picked:
            return [self._picked]
        return [name for name in TABS[tab] if name in self._offered]

    def _page_name(self) -> str | None:
        names, last = self._pages_of(self.tab), self._last_pages.get(self.tab)
        return last if last in names else next(iter(names), None)

    def _refresh_tabs(self) -> None:
        model, state = self._model, self._model.state
        counts = {
            "Shards": len(state.parts),
            "Trials": state.done,
            "Findings": len(state.findings),
            "Events": state.log.notice_count,
        }
        may_come = not (model.is_log or model.ended or state.request.job)
        wanted = {
            "Best": state.done or may_come,
            "Trials": state.done or may_come,
            "Parameters": state.done,
            "Steps": state.steps,
            "Memory": not model.is_log and (state.done or may_come or state.request.job),
            "Processes": state.processes.known or not (model.is_log or model.ended),
            "GPUs": state.gpus.cards,
            "Shards": state.parts,
            "Output": state.log.output_count or not model.is_log,
        }
        if not (self._offered and any(each.holds(self.refresh) for each in self._steadies)):
            self._offered = [name for name in self.pages if wanted.get(name, True)]
            self._counts = counts
        self._is_untouched &= state.is_live or not self._plots.underMouse()
        if self._is_untouched or not self._has_tab(self.tab):
            self.tab = "Timeline" if state.is_live else "Summary"
        tabs = [tab if self._has_tab(tab) else None for tab in TABS]
        _fill(self.tab_bar, tabs, tabs.index(self.tab))
        titles, names = _TITLES | {"Shards": parts.title(state)}, self._pages_of(self.tab)
        texts: list[str | None] = [None] * self.page_bar.count()
        for index, name in enumerate(names):
            count = f"  {self._counts[name]:,}" if name in counts else ""
            is_selected = model.stretch and name in ("Trials", "Events")
            texts[index] = (
                f"Selected {name.lower()}" if is_selected else titles.get(name, name) + count
            )
        shown = self._page_name()
        _fill(self.page_bar, texts, names.index(shown) if shown else 0)

    def _show_event(self, index: QModelIndex) -> None:
        self.moment_chosen.emit(self.events.rows[index.row()].time_s)

    def _show_finding(self, index: QModelIndex) -> None:
        self.moment_chosen.emit(self.findings.table.rows[index.row()].first_alert_s)

    def _show_winner(self, index: QModelIndex) -> None:
        if winner := self.best.rows[index.row()].winner:
            self.stretch_cleared.emit()
            self.trials.filter.clear()
            self.setCurrentWidget(self.trials)
            self._model.select_like(winner.trial)

    def _copy_triton(self) -> None:
        self._copy(triton_configs(self._model.source.origin, self._model.state) + "\n")

    def _copy_json(self) -> None:
        rows = [winner_row(winner) for winner in self._model.state.trials.winners()]
        self._copy(json.dumps(rows, indent=2))

    def _copy(self, text: str) -> None:
        QApplication.clipboard().setText(text)
        self._model.answered.emit("Copied the winners.")
