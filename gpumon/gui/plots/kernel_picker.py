"""Choosing which kernels and shapes a plot shows."""

from PySide6.QtCore import QItemSelection, QItemSelectionModel, Signal
from PySide6.QtWidgets import QLineEdit, QMenu, QToolButton, QWidget, QWidgetAction

from gpumon.gui.kit.layouts import hbox, vbox
from gpumon.gui.kit.table import Table
from gpumon.gui.kit.widgets import label, tool_button
from gpumon.state.dots import tag_for
from gpumon.state.winners import Group, Groups
from gpumon.units import format_kernel, format_ms, format_values
from gpumon.views.columns import Column, figure
from gpumon.views.winners import BriefShapes, in_order

_Select = QItemSelectionModel.SelectionFlag


class KernelPicker(QToolButton):
    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.chosen: dict[float, Group] = {}
        """By the tag of their dots, in the order of choosing. With none, all are shown."""
        self._groups, self._shapes = Groups(), BriefShapes()
        self.search = QLineEdit(placeholderText="Search. Enter chooses all that match")
        self.search.setAccessibleName("Search the kernels and shapes")
        columns: list[Column[Group]] = [
            Column("Kernel", lambda group: group.kernel[:40]),
            figure("Best", lambda group: group.best_ms, format_ms),
            Column("Shape", lambda group: format_values(group.shape), brief=self.shape_of),
        ]
        self.table = Table("Kernels and shapes", columns, "")
        self.table.setSelectionMode(Table.SelectionMode.MultiSelection)
        self.table.setSortingEnabled(False)
        self.everything = tool_button("Show all", self.table.clearSelection)
        panel, menu = QWidget(minimumWidth=640, minimumHeight=330), QMenu(self)
        hint = label("Click a row to add it to the plot, or to take it out.", "muted")
        vbox(self.search, self.table, hbox(hint, self.everything, grow=hint), of=panel)
        (action := QWidgetAction(menu)).setDefaultWidget(panel)
        menu.addAction(action)
        self.setMenu(menu)
        self.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        self.setProperty("look", "menu")
        self.setAccessibleName("Which kernels and shapes are plotted")
        menu.aboutToShow.connect(self._list)
        self.search.textChanged.connect(self._narrow)
        self.search.returnPressed.connect(self._choose_matches)
        self.table.selectionModel().selectionChanged.connect(self._take_selection)

    def offer(self, groups: Groups) -> None:
        self._groups = groups
        self.setVisible(len(groups) > 1)
        which = f"{len(self.chosen):,} of" if self.chosen else "All"
        self.setText(f"{which} {len(groups):,} shapes")

    def shape_of(self, group: Group) -> str:
        return self._shapes.of(group.kernel, group.shape, self._groups)

    def _list(self) -> None:
        self.table.replace(in_order(self._groups), lambda group: group.key)
        self._narrow()
        self.search.setFocus()

    def _narrow(self) -> None:
        """A word with ``=`` must match whole, so that ``n=1`` does not find ``n=16``."""
        words = self.search.text().lower().split()
        for index, group in enumerate(self.table.rows):
            text = format_kernel(group.kernel, group.shape).lower()
            matches = (word in (text.split() if "=" in word[:-1] else text) for word in words)
            self.table.setRowHidden(index, not all(matches))

    def _choose_matches(self) -> None:
        table, selection = self.table, QItemSelection()
        for index in (n for n in range(len(table.rows)) if not table.isRowHidden(n)):
            selection.select(*[table.model().index(index, 0)] * 2)
        table.selectionModel().select(selection, _Select.ClearAndSelect | _Select.Rows)
        self.menu().hide()

    def _take_selection(self) -> None:
        selected = {tag_for(group): group for group in self.table.all_selected()}
        self.chosen = {tag: selected[tag] for tag in (*self.chosen, *selected) if tag in selected}
        self.changed.emit()
