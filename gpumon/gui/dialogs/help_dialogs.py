"""About, and the list of shortcuts."""

import platform

from PySide6.QtCore import Qt, qVersion
from PySide6.QtGui import QKeySequence
from PySide6.QtWidgets import (
    QApplication,
    QDialog,
    QDialogButtonBox,
    QGridLayout,
    QMenu,
    QMessageBox,
    QWidget,
)

from gpumon.gui.kit.layouts import hbox, vbox
from gpumon.gui.kit.widgets import label, message_box
from gpumon.runlog.home import home
from gpumon.version import VERSION

_Keys = list[tuple[str, str]]
_ELSEWHERE: dict[str, _Keys] = {
    "On a plot": [
        ("Zoom", "+, -, or scroll"),
        ("Pan", "Left, Right, or drag"),
        ("Select a stretch", "Shift+drag"),
        ("Select what is in view", "Enter"),
        ("Show all", "Home, or double-click"),
        ("Follow the run", "End"),
    ],
    "In a table": [
        ("Open a winner's trial", "Enter"),
        ("Zoom to an event or finding", "Enter"),
    ],
    "On the start page": [
        ("Open a run", "Enter"),
        ("Select a second", "Ctrl+click"),
        ("Name and note", "F2"),
        ("Delete", "Del"),
    ],
}
_COLUMNS = (("File", "Run", "Help"), ("View",), tuple(_ELSEWHERE))


def about_box(parent: QWidget) -> QMessageBox:
    box = message_box(parent, "About gpumon", f"gpumon {VERSION}")
    box.setInformativeText(
        "Tunes GPU kernels in isolated workers, and watches and caps their memory.\n\n"
        f"Python {platform.python_version()}, Qt {qVersion()}\nRuns are kept in {home()}\n\n"
        "MIT licence. Qt and PySide are used under the LGPL."
    )
    box.setIconPixmap(QApplication.windowIcon().pixmap(64, 64))
    return box


def shortcuts_of(menu: QMenu) -> _Keys:
    found: _Keys = []
    for action in menu.actions():
        if isinstance(inner := action.menu(), QMenu):
            found += shortcuts_of(inner)
        elif keys := action.shortcut().toString(QKeySequence.SequenceFormat.NativeText):
            found.append((action.text().replace("&", "").rstrip("…"), keys))
    return found


class ShortcutsDialog(QDialog):
    def __init__(self, parent: QWidget, menus: list[QMenu]) -> None:
        super().__init__(parent)
        self.setWindowTitle("Shortcuts")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        groups = {menu.title().replace("&", ""): shortcuts_of(menu) for menu in menus} | _ELSEWHERE
        columns = hbox(spacing=36)
        for titles in _COLUMNS:
            grid = QGridLayout()
            grid.setHorizontalSpacing(24)
            grid.setVerticalSpacing(4)
            for title in titles:
                grid.addWidget(label(title, "strong"), grid.rowCount(), 0, 1, 2)
                for what, keys in groups[title]:
                    grid.addWidget(label(what), row := grid.rowCount(), 0)
                    grid.addWidget(label(keys, "muted"), row, 1, Qt.AlignmentFlag.AlignRight)
                grid.setRowMinimumHeight(grid.rowCount(), 10)
            grid.setRowStretch(grid.rowCount(), 1)
            columns.addLayout(grid)
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Close)
        buttons.rejected.connect(self.reject)
        vbox(columns, buttons, of=self, margins=(20, 16, 20, 14))
