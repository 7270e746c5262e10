"""Where memory goes: the kinds that grow, each inspection's lines and census, and the causes."""

import textwrap
from typing import NamedTuple

from PySide6.QtWidgets import QApplication, QPlainTextEdit, QSplitter, QStackedWidget, QWidget

from gpumon.findings.words.inspections import refusal
from gpumon.gui.kit.layouts import vbox
from gpumon.gui.kit.table import LiveTable
from gpumon.gui.kit.widgets import ElidedLabel, text_view, tool_button, tooltip
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.tabs.causes_tab import CausesTable
from gpumon.protocol.commands import Inspect
from gpumon.protocol.inspection import DEFAULT_INSPECTION_S, Inspection
from gpumon.units import format_clock
from gpumon.views import inspections
from gpumon.views.columns import Column

_OFFER = f"Trace for {DEFAULT_INSPECTION_S:.0f} s the process that leaks, or else the largest."
_NOTHING = Inspection(0, "")


class _Topic(NamedTuple):
    name: str
    page: QWidget
    caption: str
    inspection: Inspection = _NOTHING


class MemoryTab(QSplitter):
    def __init__(self, model: RunModel) -> None:
        super().__init__(childrenCollapsible=False)
        self._model, self._front = model, ""
        self.inspect = tool_button("Inspect", lambda: model.send(Inspect()))
        self.copy = tool_button("Copy", self._copy)
        self.copy.setToolTip("Copy this inspection as text, for a bug report.")
        names: list[Column[_Topic]] = [Column("", lambda topic: topic.name)]
        self.topics = LiveTable(
            "Topics", names, "", self._topics, lambda t: (t.name, t.inspection.part)
        )
        self.topics.horizontalHeader().hide()
        self.topics.setAlternatingRowColors(False)
        self.growing = LiveTable(
            "What grows",
            inspections.GROWING,
            "No leak has been found.",
            lambda: inspections.growing(model.state),
            lambda part: (part.found.key, part.region),
        )
        self.sites = LiveTable("Lines", inspections.SITES, "", lambda: [*self._shown.sites])
        self.census = LiveTable("Census", inspections.CENSUS, "", lambda: [*self._shown.census])
        self.causes = CausesTable(model)
        self.stack, self.caption = text_view(name="The selected line's stack"), ElidedLabel()
        self.stack.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self._lines, self._pages = QSplitter(childrenCollapsible=False), QStackedWidget()
        self._lines.addWidget(self.sites)
        self._lines.addWidget(self.stack)
        self._lines.setSizes([500, 500])
        for page in (self.growing, self._lines, self.census, self.causes):
            self._pages.addWidget(page)
        self._pages.setCurrentWidget(self.growing if model.state.request.job else self.causes)
        self.addWidget(self.topics)
        self.addWidget(right := QWidget())
        vbox(self.caption, self._pages, of=right, spacing=4, margins=(2, 4, 0, 0))
        self.setStretchFactor(1, 1)
        self.setSizes([150, 1100])
        self.topics.selectionModel().selectionChanged.connect(self._show_topic)
        self.sites.selectionModel().selectionChanged.connect(self._show_stack)

    @property
    def shows_causes(self) -> bool:
        return self._pages.currentWidget() is self.causes

    def refresh(self) -> None:
        state, topics = self._model.state, self.topics
        why_not = refusal(state, state.inspections.running)
        if not (why_not or self._model.takes_commands):
            why_not = "This run takes no commands from here."
        self.inspect.setEnabled(not why_not)
        self.inspect.setToolTip(tooltip(why_not or _OFFER))
        topics.refresh()
        # The one with most to say is in front, until the user chooses. A new inspection is news.
        front = min(topics.rows, key=lambda topic: self._rank(topic.page))
        if front.name != self._front or topics.selected() is None:
            is_untouched = (topics.selected() or front).name in (self._front, front.name)
            self._front = front.name
            if is_untouched or front.page is self._lines:
                topics.select(front)
        self._show_topic()

    @property
    def _shown(self) -> Inspection:
        return topic.inspection if (topic := self.topics.selected()) else _NOTHING

    def _rank(self, page: QWidget) -> int:
        is_empty = page is self.growing and not inspections.growing(self._model.state)
        order: list[QWidget] = [self._lines, self.growing, self.causes, self.census]
        return len(order) if is_empty else order.index(page)

    def _topics(self) -> list[_Topic]:
        state = self._model.state
        why_not = refusal(state, state.inspections.running)
        hint = why_not or "Inspect finds the lines that allocate it."
        about = ("The kind of memory that each leak is in.", inspections.trimmed(state), hint)
        topics = [_Topic("What grows", self.growing, " ".join(filter(None, about)))]
        for each in reversed(state.inspections.latest):
            found, at = each.inspection, format_clock(each.time_s)
            topics.append(_Topic(f"Lines at {at}", self._lines, inspections.account(found), found))
            if found.census:
                caption = f"What {found.name} had more of at the end of its inspection."
                topics.append(_Topic(f"Census at {at}", self.census, caption, found))
        if not state.request.job:
            caption = "The memory that the trials of each kernel and value leave behind."
            topics.append(_Topic("Causes", self.causes, caption))
        return topics

    def _show_topic(self) -> None:
        if topic := self.topics.selected():
            running = self._model.state.inspections.running
            self.caption.setText(f"Inspecting {running.name}…" if running else topic.caption)
            self._pages.setCurrentWidget(topic.page)
            self.copy.setEnabled(topic.inspection is not _NOTHING)
            for table in (self.growing, self.sites, self.census):
                table.refresh()
            if self.shows_causes:
                self.causes.refresh()
            if self.sites.rows and self.sites.selected() is None:
                self.sites.selectRow(0)
            self._show_stack()

    def _show_stack(self) -> None:
        text = inspections.stack(site) if (site := self.sites.selected()) else ""
        if not self.sites.rows:  # all that there is to say, which the caption may cut short
            text = "\n".join(textwrap.wrap(inspections.account(self._shown), 120))
        self.sites.setVisible(bool(self.sites.rows))
        if text != self.stack.toPlainText():  # or the user's selection would be lost
            self.stack.setPlainText(text)

    def _copy(self) -> None:
        QApplication.clipboard().setText(inspections.as_text(self._shown))
        self._model.answered.emit("Copied the inspection.")
