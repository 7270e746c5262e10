"""Every trial, with a filter, and the details of the selected one."""

from typing import Any

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QLineEdit, QSplitter

from gpumon.errors import InputError
from gpumon.gui.kit.pacing import Redraws
from gpumon.gui.kit.widgets import restyle, tooltip
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.tabs.trial_columns import TrialTable
from gpumon.gui.tabs.trial_details import TrialDetails
from gpumon.views import trial_filter

_EXAMPLE = "Filter, such as: num_warps=8 time<2ms"


class TrialsTab(QSplitter):
    def __init__(self, model: RunModel) -> None:
        super().__init__(childrenCollapsible=False)
        self._model = model
        self._listed: object = None
        self._is_listing, self._problem = False, ""
        self._redraws = Redraws(self, self.list_trials, share=0.02)
        self._redraws.rest_s = (0.08, 5.0)
        self.table = TrialTable(model.state)
        self.filter = QLineEdit(placeholderText=_EXAMPLE, clearButtonEnabled=True)
        self.filter.setAccessibleName("Filter trials")
        self.filter.setToolTip(tooltip(trial_filter.HELP))
        self.filter.setFixedWidth(360)
        self.filter.setProperty("look", "small")
        self.filter.textChanged.connect(self._list)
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
        self.table.steady.run(self._list)

    def _list(self) -> None:
        if not self.isVisible():
            return
        from gpumon.gui.model.trial_matching import matching  # the first picture needs no pyarrow

        model, table = self._model, self.table
        store, text = model.trials.current(), self.filter.text().strip()
        if self._listed != (wanted := (store, store.count, text, model.stretch)):
            is_first = not len(table.rows) and not model.is_live
            self._listed, self._is_listing, table.store = wanted, True, store
            try:
                rows: Any = matching(store, trial_filter.parse(text), model.stretch)
                self._problem = ""
            except InputError as error:
                rows, self._problem = [], str(error)
            restyle(self.filter, "invalid", "yes" if self._problem else "")
            table.show_now(rows, follow=not is_first)
            self._is_listing = False
            self._show_selection(scroll=is_first)
        blank = "No trial matches." if text or model.stretch else "No trials."
        is_reading = model.trials.is_loading and not store.count
        reading = f"Reading {model.state.done:,} trials…" if is_reading else ""
        table.when_empty = self._problem or reading or blank
        table.viewport().update()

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
