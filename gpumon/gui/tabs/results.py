"""The tabs under the plots: results, findings, memory, events and output."""

import itertools
import json
from dataclasses import replace
from typing import Protocol, cast

from PySide6.QtCore import QModelIndex, Qt, Signal
from PySide6.QtWidgets import QApplication, QWidget

from gpumon.gui.kit.layouts import hbox
from gpumon.gui.kit.table import LiveTable
from gpumon.gui.kit.widgets import Tabs, first_control, label, tool_button
from gpumon.gui.model.glance import is_log
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.tabs.about_tab import AboutTab
from gpumon.gui.tabs.event_tabs import EventsTab, OutputTab
from gpumon.gui.tabs.findings_view import FindingsTab
from gpumon.gui.tabs.memory_tab import MemoryTab
from gpumon.gui.tabs.parameters_tab import ParametersTab
from gpumon.gui.tabs.shards_tab import ShardsTab
from gpumon.gui.tabs.steps_tab import StepsTab
from gpumon.gui.tabs.trials_tab import TrialsTab
from gpumon.units import format_clock
from gpumon.views import gpus, history, memory, parts, winners
from gpumon.views.report import winner_row
from gpumon.views.snippets import triton_configs


class _Page(Protocol):
    def refresh(self) -> None: ...


class Results(Tabs):
    stretch_cleared = Signal()
    wanted = Signal()
    """The user has asked for a table, which may be hidden."""
    moment_chosen = Signal(float)
    steps_began = Signal()
    """The job prints steps and no trials, so Steps has come to the front."""

    def __init__(self, model: RunModel) -> None:
        super().__init__("Tables")
        self._model = model
        origin, state = model.source.origin, model.state
        self.best = LiveTable(
            "Best",
            [*winners.COLUMNS, replace(winners.VERDICT, text=winners.Best.verdict_and_ties)],
            "The best config of each kernel and shape will be here.",
            lambda: winners.rows(origin, state),
            lambda best: best.group.key,
        )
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
        self.gpus = LiveTable(
            "GPUs", gpus.OF_A_RUN, "", lambda: gpus.rows(state), lambda row: row.gpu.uuid
        )
        self.shards = ShardsTab(model)
        self.events = EventsTab(model)
        self.output = OutputTab(state, model.source.is_copy)
        self.about = AboutTab(model)
        self.pages: dict[str, QWidget] = {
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
        for name, page in self.pages.items():
            self.addTab(page, name)
        self._front: QWidget = self.best
        self.setCurrentWidget(self.best)
        self.setTabVisible(self.indexOf(self.shards), False)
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
        corner, tools = QWidget(), (self.left_out, self.stretch_button, *self._tools)
        hbox(*tools, of=corner, margins=(0, 0, 0, 3))
        for tool in tools:
            tool.hide()
        self.setCornerWidget(corner, Qt.Corner.TopRightCorner)
        for before, after in itertools.pairwise([self.tabBar(), self.stretch_button, *self._tools]):
            self.setTabOrder(before, after)
        self.currentChanged.connect(self.refresh)
        self.memory.topics.clicked.connect(self.refresh)
        self.events.activated.connect(self._show_event)
        self.findings.table.activated.connect(self._show_finding)
        self.best.activated.connect(self._show_winner)

    def offered(self) -> list[str]:
        return [name for index, name in enumerate(self.pages) if self.isTabVisible(index)]

    def show_page(self, name: str) -> None:
        self.wanted.emit()
        self.setCurrentWidget(page := self.pages[name])
        (first_control(page) or page).setFocus(Qt.FocusReason.ShortcutFocusReason)

    def begin_filter(self) -> None:
        self.wanted.emit()
        has_trials = "Trials" in self.offered() and self.currentWidget() is not self.events
        page = self.trials if has_trials else self.events
        self.setCurrentWidget(page)
        page.filter.setFocus(Qt.FocusReason.ShortcutFocusReason)

    def show_trial(self, number: int) -> None:
        self.wanted.emit()
        self.stretch_cleared.emit()
        self.setCurrentWidget(self.trials)
        self.trials.select(number)

    def show_stretch(self, stretch: tuple[float, float] | None) -> None:
        self.trials.list_trials()  # at once, even while a live run rests between listings
        if stretch:
            self.stretch_button.setText(f"{' to '.join(map(format_clock, stretch))}  ×")
            if self.currentWidget() not in self._narrowed():
                self.setCurrentWidget(self.trials if self._model.state.done else self.events)
        self.refresh()

    def refresh(self) -> None:
        """Only the tab in view is brought up to date."""
        self._refresh_tabs()
        page, state = self.currentWidget(), self._model.state
        self.stretch_button.setVisible(bool(self._model.stretch) and page in self._narrowed())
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

    def _refresh_tabs(self) -> None:
        model, state = self._model, self._model.state
        counts = {
            "Shards": len(state.parts),
            "Trials": state.done,
            "Findings": len(state.findings),
            "Events": state.log.notice_count,
        }
        may_come = not (is_log(model) or model.ended or state.request.job)
        why_empty = winners.remarks(model.source.origin, state) if not state.done else ""
        wanted = {
            "Best": state.done or may_come or why_empty,
            "Trials": state.done or may_come,
            "Parameters": state.done,
            "Steps": state.steps,
            "Memory": not is_log(model) and (state.done or may_come or state.request.job),
            "Processes": state.processes.known or not (is_log(model) or model.ended),
            "GPUs": state.gpus.cards,
            "Shards": state.parts,
            "Output": state.log.output_count or not is_log(model),
        }
        was_offered, was_current = self.offered(), self.currentWidget()
        self.blockSignals(True)
        for index, name in enumerate(self.pages):
            title = parts.title(state) if name == "Shards" else name
            text = f"{title}  {counts[name]:,}" if name in counts else title
            if self.tabText(index) != text:
                self.tabBar().setTabText(index, text)
            if (name in was_offered) != (is_wanted := bool(wanted.get(name, True))):
                self.setTabVisible(index, is_wanted)
        front = self._front_page()
        is_gone = not self.isTabVisible(self.indexOf(was_current))
        is_untouched = was_current is self._front or is_gone
        if is_untouched and front is not was_current:
            self.setCurrentWidget(front)
        self.blockSignals(False)
        if is_untouched and front is self.steps and self._front is not front:
            self.steps_began.emit()
        self._front = front
        if model.ended or state.request.job:
            self.best.when_empty = why_empty or "No candidate was timed."

    def _front_page(self) -> QWidget:
        """The one with most to say, until the user chooses."""
        state, offered = self._model.state, self.offered()
        if state.parts and state.is_live and not state.done:
            return self.shards
        ranked = ["Best"] if state.done or not state.request.job else []
        ranked += ["Steps", "Findings" if is_log(self._model) else "Processes", "Events"]
        return self.pages[next(name for name in ranked if name in offered)]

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
