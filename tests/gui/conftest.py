import pytest
from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QKeySequence
from PySide6.QtWidgets import QApplication, QMessageBox
from support import wait_for

from gpumon.gui import app
from gpumon.gui.dialogs.new_run import NewRunDialog
from gpumon.gui.kit import steady
from gpumon.gui.main_window import MainWindow


@pytest.fixture(scope="session")
def prepared(qapp):
    app.prepare(qapp)


class User:
    """Clicks and types in the real window."""

    def __init__(self, qtbot):
        self.qtbot = qtbot
        self.windows = []
        self.open_app()

    def open_app(self, resize=True):
        self.window = MainWindow()
        self.windows.append(self.window)
        if resize:
            self.window.resize(1280, 700)
        with self.qtbot.waitExposed(self.window):
            self.window.show()

    @property
    def view(self):
        return self.window.tabs.currentWidget()

    def wait(self, condition):
        return wait_for(condition, pause=lambda seconds: self.qtbot.wait(int(seconds * 1000)))

    def click(self, widget):
        self.wait(lambda: widget.isVisible() and widget.isEnabled())
        self.qtbot.mouseClick(widget, Qt.MouseButton.LeftButton)

    def click_row(self, table, row, modifier=Qt.KeyboardModifier.NoModifier):
        cell = table.visualRect(table.model().index(row, 0))
        self.qtbot.mouseClick(table.viewport(), Qt.MouseButton.LeftButton, modifier, cell.center())

    def type(self, field, text, enter=False):
        field.selectAll()
        self.qtbot.keyClick(field, Qt.Key.Key_Delete)
        self.qtbot.keyClicks(field, str(text))
        if enter:
            self.qtbot.keyClick(field, Qt.Key.Key_Return)

    def new_run_dialog(self, spec=None):
        self.click(self.window.start_page.new_run)
        dialog = self.window.findChild(NewRunDialog)
        if spec:
            dialog.kernels.setCurrentText("My own spec file")
            self.type(dialog.spec, spec)
            dialog.limits.fields["workers"].setValue(1)
        return dialog

    def start(self, dialog):
        self.click(dialog.verb)
        self.wait(lambda: self.window.views)
        return self.view

    def run(self, spec):
        return self.start(self.new_run_dialog(spec))

    def open(self, run, tab="Timeline"):
        self.window.open_each([str(run.path)])
        return self.loaded(tab)

    def loaded(self, tab="Timeline"):
        """With no tab, the run stays on the one that it opened on."""
        self.wait(lambda: self.window.view and self.view.header.state.text() not in ("", "loading"))
        if tab:
            self.view.results.show_page(tab)
            self.wait(self.view.timeline.isVisible if tab == "Timeline" else lambda: True)
        return self.view

    def settle(self):
        """Until the plots have their size and are drawn at it, so that a point can be aimed at."""
        timeline = self.view.timeline
        for _ in range(3):
            timeline.draw()
            QApplication.processEvents()

    def press(self, keys):
        """As the keyboard would, so that shortcuts and the focus decide what it does."""
        self.window.activateWindow()
        self.wait(self.window.isActiveWindow)
        self.qtbot.keySequence(QApplication.focusWidget() or self.window, QKeySequence(keys))

    def dialog(self, kind=QMessageBox):
        return self.wait(lambda: next(filter(kind.isVisible, self.window.findChildren(kind)), None))

    def answer(self, words):
        box = self.dialog()
        text = box.text()
        next(each for each in box.buttons() if words in each.text().replace("&", "")).click()
        return text

    def close_window(self, answer):
        def press():
            box = QApplication.activeModalWidget()
            assert isinstance(box, QMessageBox)
            next(each for each in box.buttons() if answer in each.text()).click()

        QTimer.singleShot(0, press)
        return self.window.close()

    @staticmethod
    def cells(table, header):
        model = table.model()
        headers = [
            model.headerData(n, Qt.Orientation.Horizontal) for n in range(model.columnCount())
        ]
        return [model.index(row, headers.index(header)).data() for row in range(model.rowCount())]


@pytest.fixture
def user(prepared, qtbot, monkeypatch):
    monkeypatch.setattr(steady, "REST_S", 0)  # the pointer lies wherever the last test left it
    person = User(qtbot)
    yield person
    for window in person.windows:
        for view in window.views:
            view.model.close()
        window.hide()
        window.deleteLater()
