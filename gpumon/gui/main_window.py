"""The window: a start page, a tab for each run, and what happens when they are closed."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt
from PySide6.QtGui import QCloseEvent, QKeySequence
from PySide6.QtWidgets import (
    QApplication,
    QFileDialog,
    QMainWindow,
    QMessageBox,
    QTabBar,
    QTabWidget,
)

from gpumon.client.feed import Feed
from gpumon.client.launch import resume_run
from gpumon.gui import theme
from gpumon.gui.attach_dialog import AttachDialog
from gpumon.gui.background import in_background
from gpumon.gui.new_run import NewRunDialog
from gpumon.gui.run_model import RunModel
from gpumon.gui.start_page import StartPage
from gpumon.gui.widgets import restyle
from gpumon.protocol import Stop
from gpumon.records import Request
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import find_run
from gpumon.runlog.source import Source

if TYPE_CHECKING:
    from gpumon.gui.run_view import RunView

_MESSAGE_MS = 6000


class MainWindow(QMainWindow):
    def __init__(self) -> None:
        super().__init__()
        self.views: list[RunView] = []
        self._last_request: Request | None = None
        self.start_page = StartPage()
        self.start_page.new_run.clicked.connect(lambda: self.ask_new_run())
        self.start_page.attach.clicked.connect(self.ask_attach)
        self.start_page.open.clicked.connect(self._ask_open)
        self.start_page.run_chosen.connect(self.open_run)
        self.tabs = QTabWidget(tabsClosable=True)
        self.tabs.addTab(self.start_page, "Start")
        for side in QTabBar.ButtonPosition:
            self.tabs.tabBar().setTabButton(0, side, None)
        self.tabs.tabCloseRequested.connect(self.close_tab)
        self.tabs.currentChanged.connect(self._update_titles)
        self.setCentralWidget(self.tabs)
        self.statusBar().setSizeGripEnabled(False)
        self._add_menus()
        self._update_titles()
        room = self.screen().availableSize()
        self.resize(min(1360, room.width()), min(860, room.height() - 30))

    def ask_new_run(self, previous: Request | None = None) -> None:
        dialog = NewRunDialog(self, previous or self._last_request)
        dialog.launched.connect(self.show_launched)
        dialog.finished.connect(dialog.deleteLater)
        dialog.show()

    def ask_attach(self) -> None:
        dialog = AttachDialog(self)
        dialog.launched.connect(self.show_source)
        dialog.finished.connect(dialog.deleteLater)
        dialog.show()

    def show_launched(self, feed: Feed) -> None:
        if feed.folder.meta.request.kind != "attached":
            self._last_request = feed.folder.meta.request
        self.show_source(feed)

    def open_run(self, folder: RunFolder) -> None:
        view = self._view_of(str(folder.path))
        if view and not view.model.ended:
            self.tabs.setCurrentWidget(view)
        else:  # read it again: it may have been resumed from elsewhere
            self.show_source(Feed(folder))

    def close_tab(self, index: int) -> None:
        for view in self.views:
            if view is self.tabs.widget(index) and self._may_leave([view]):
                self._remove(view)

    def closeEvent(self, event: QCloseEvent) -> None:
        event.setAccepted(self._may_leave(self.views))
        if event.isAccepted():
            for view in self.views:
                view.model.close()

    def _add_menus(self) -> None:
        application = QApplication.instance()
        assert isinstance(application, QApplication)
        menus: dict[str, list[tuple[str, str, Callable[[], object]]]] = {
            "&File": [
                ("&New run…", "Ctrl+N", lambda: self.ask_new_run()),
                ("&Attach…", "Ctrl+Shift+A", self.ask_attach),
                ("&Open…", "Ctrl+O", self._ask_open),
                ("&Close tab", "Ctrl+W", lambda: self.close_tab(self.tabs.currentIndex())),
                ("&Quit", "Ctrl+Q", self.close),
            ],
            "&View": [
                ("&Light", "", lambda: theme.apply(application, theme.LIGHT)),
                ("&Dark", "", lambda: theme.apply(application, theme.DARK)),
            ],
        }
        for title, entries in menus.items():
            menu = self.menuBar().addMenu(title)
            for text, keys, handler in entries:
                menu.addAction(text, handler).setShortcut(QKeySequence(keys))

    def _view_of(self, place: str) -> "RunView | None":
        return next((view for view in self.views if view.model.source.origin.place == place), None)

    def show_source(self, source: Source) -> None:
        from gpumon.gui.run_view import RunView  # pyqtgraph takes as long to import as all the rest

        older = self._view_of(source.origin.place)
        view = RunView(RunModel(source))
        view.model.changed.connect(self._update_titles)
        view.model.answered.connect(lambda text: self.statusBar().showMessage(text, _MESSAGE_MS))
        view.resume_asked.connect(lambda allow_changes: self._resume(view, allow_changes))
        view.edit_asked.connect(lambda: self.ask_new_run(source.request))
        self.views.append(view)
        self.tabs.insertTab(self.tabs.indexOf(older) if older else self.tabs.count(), view, "")
        self.tabs.setCurrentWidget(view)
        view.setFocus()
        if older:
            self._remove(older)

    def _remove(self, view: "RunView") -> None:
        self.views.remove(view)
        view.model.close()
        self.tabs.removeTab(self.tabs.indexOf(view))
        view.deleteLater()

    def _resume(self, view: "RunView", allow_changes: bool) -> None:
        folder = view.model.source.own_folder
        assert folder
        in_background(
            view,
            lambda: resume_run(folder, allow_changes).feed,
            self.show_launched,
            view.refusal.say,
        )

    def _update_titles(self) -> None:
        title = "gpumon"
        for view in self.views:
            name, index = view.model.name[:40], self.tabs.indexOf(view)
            if self.tabs.tabText(index) != (text := name.replace("&", "&&")):
                self.tabs.setTabText(index, text)
            if view is self.tabs.currentWidget():
                title = f"{name} – gpumon"
        self.setWindowTitle(title)

    def _ask_open(self) -> None:
        if name := QFileDialog.getExistingDirectory(self, "Open a run's folder"):
            in_background(self, lambda: find_run(name), self.open_run, self._complain)

    def _box(self, title: str, text: str) -> QMessageBox:
        box = QMessageBox(self, text=text, textFormat=Qt.TextFormat.PlainText)
        box.setWindowTitle(title)
        box.finished.connect(box.deleteLater)
        return box

    def _complain(self, problem: str) -> None:
        self._box("Cannot open the run", problem).open()

    def _may_leave(self, views: list["RunView"]) -> bool:
        """Ask what is to become of any live runs. False if the user changes their mind."""
        live = [view.model for view in views if not view.model.ended and view.model.state.is_live]
        if not live:
            return True
        one = len(live) == 1
        box = self._box(
            "Keep the run going?" if one else "Keep the runs going?",
            f"{', '.join(model.name for model in live)} {'is' if one else 'are'} still running.\n\n"
            "A run goes on without the window. You will find it on the start page."
            + (
                " A job that was attached to goes on either way."
                if any(model.state.request.kind == "attached" for model in live)
                else ""
            ),
        )
        keep = box.addButton("&Keep running", QMessageBox.ButtonRole.AcceptRole)
        only_watched = all(model.state.request.kind == "attached" for model in live)
        stop = box.addButton(
            "&Detach" if only_watched else "&Stop it" if one else "&Stop them",
            QMessageBox.ButtonRole.DestructiveRole,
        )
        box.setEscapeButton(box.addButton("Cancel", QMessageBox.ButtonRole.RejectRole))
        restyle(keep, "look", "primary")
        box.setDefaultButton(keep)
        chosen: list[object] = []
        box.buttonClicked.connect(chosen.append)
        box.exec()
        if stop in chosen:
            for model in live:
                model.send(Stop(end_job=model.state.request.kind == "wrapped"))
        return keep in chosen or stop in chosen
