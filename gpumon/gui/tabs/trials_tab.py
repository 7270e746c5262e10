"""Every trial, with a filter, and the details of the selected one."""

from typing import Any

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QLineEdit, QSplitter

from gpumon.gui.kit.pacing import Redraws
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.tabs.trial_columns import TrialTable
from gpumon.gui.tabs.trial_details import TrialDetails


class TrialsTab(QSplitter):
    def __init__(self, model: RunModel) -> None:
        super().__init__(childrenCollapsible=False)
        self._model = model
        self._listed: object = None
        self._is_listing = False
        self._redraws = Redraws(self, self.list_trials, share=0.02)
        self._redraws.rest_s = (0.08, 5.0)
        self.table = TrialTable()
        self.filter = QLineEdit(placeholderText="Filter trials", clearButtonEnabled=True)
        self.filter.setAccessibleName("Filter trials")
        self.filter.setToolTip("Words that a trial must all have, such as: failed num_warps=8")
        self.filter.setFixedWidth(260)
        self.filter.setProperty("look", "small")
        self.filter.textChanged.connect(self.list_trials)
        self.pane = TrialDetails(model)
        self.details, self.save_reproducer = self.pane.text, self.pane.save_reproducer
        self.addWidget(self.table)
        self.addWidget(self.pane)
        self.setSizes([600, 400])
        self.table.selectionModel().selectionChanged.connect(self._on_row_chosen)
        model.trial_selected.connect(self._show_selection)
        model.trials.loaded.connect(self.list_trials)

    def refresh(self) -> None:
        self._redraws.request(at_once=not self._model.is_live)

    def showEvent(self, event: QShowEvent) -> None:
        self.list_trials()

    def select(self, number: int) -> None:
        self.filter.clear()
        self._model.select_trial(number)
        self.list_trials()

    def list_trials(self) -> None:
        if not self.isVisible():
            return
        model, table = self._model, self.table
        store, words = model.trials.current(), self.filter.text().lower().split()
        is_narrowed = bool(words or model.stretch)
        table.when_empty = "No trial matches." if is_narrowed else "No trials."
        if model.trials.is_loading and not store.count:
            table.when_empty = f"Reading {model.state.done:,} trials…"
        table.viewport().update()
        if self._listed != (wanted := (store, store.count, words, model.stretch)):
            is_first = not len(table.rows) and not model.is_live
            self._listed, self._is_listing, table.store = wanted, True, store
            rows: Any = store.matching(words, model.stretch)
            table.grow_to(rows, follow=not is_first)
            self._is_listing = False
            self._show_selection(scroll=is_first)

    def _show_selection(self, scroll: bool = True) -> None:
        table, number = self.table, self._model.selected_number
        row = table.store.row_of(number) if table.store and number else None
        if row != table.selected():
            self._is_listing = True
            table.select(row, scroll)
            self._is_listing = False

    def _on_row_chosen(self) -> None:
        if not self._is_listing and self.table.store:
            row = self.table.selected()
            self._model.select_trial(None if row is None else int(self.table.store["trial"][row]))
