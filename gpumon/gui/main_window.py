"""The window: a start page, a tab for each run, and what happens when they are closed."""

import functools
import gc
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QEvent, Qt, QTimer
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDragLeaveEvent, QDropEvent
from PySide6.QtWidgets import QApplication, QMainWindow, QTabBar, QWidget

from gpumon.gui import opening
from gpumon.gui.dialogs.form_dialog import FormDialog
from gpumon.gui.dialogs.leaving import may_leave
from gpumon.gui.kit import settings, theme
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.widgets import Tabs, Toast, dot_icon, menu_text, question, tooltip
from gpumon.gui.menus import Menus
from gpumon.gui.model.glance import Glance, host_of
from gpumon.gui.opening import OpeningPage
from gpumon.gui.start.housekeeping import BaselineDialog, LabelDialog, ask_to_delete
from gpumon.gui.start.start_page import StartPage
from gpumon.gui.tray import Tray
from gpumon.launch import resuming
from gpumon.protocol.records import LIVE_STATES, Request
from gpumon.runlog.listing import ListedRun
from gpumon.runlog.source import Origin, Source

if TYPE_CHECKING:
    from gpumon.gui.model.run_model import RunModel
    from gpumon.gui.run.compare_view import CompareView
    from gpumon.gui.run.run_view import RunView

_NAME_LENGTH = 40


class MainWindow(QMainWindow):
    def __init__(self) -> None:
        super().__init__()
        self.views: list[RunView] = []
        self._glances: dict[RunView, Glance] = {}
        self._comparisons: dict[CompareView, list[Source]] = {}
        self._last_launch: tuple[Request | None, str] = (None, "")
        self._shows_clock_time = settings.text("axis") != "elapsed"
        self.start_page = StartPage()
        self.tabs = Tabs("Open runs")
        self.tabs.setTabsClosable(True)
        self.tabs.setMovable(True)
        self.tabs.addTab(self.start_page, "Start")
        for side in QTabBar.ButtonPosition:
            self.tabs.tabBar().setTabButton(0, side, None)
        self.setCentralWidget(self.tabs)
        self.toast = Toast(self)
        self.tray = Tray(self)
        self._ask_to_delete = functools.partial(ask_to_delete, self, on_deleted=self._on_deleted)
        self.menus = Menus(self)
        for chooser in (self.menus, self.start_page):
            chooser.chosen.connect(self._perform)
            chooser.recent_chosen.connect(self.open_as_one)
        self.start_page.open.setMenu(self.menus.opening)
        self.start_page.selection_changed.connect(self._update_menus)
        self.start_page.gpus.opened.connect(self.show_source)
        self.start_page.gpus.failed.connect(self.toast.say)
        self.tabs.tabCloseRequested.connect(self.close_tab)
        self.tabs.currentChanged.connect(self._on_turned)
        self.setAcceptDrops(True)
        self._on_turned()
        if not self.restoreGeometry(settings.layout("geometry")):
            room = self.screen().availableSize()
            self.resize(min(1360, room.width()), min(860, room.height() - 30))

    @property
    def view(self) -> "RunView | None":
        """The run in front."""
        return next((view for view in self.views if view is self.tabs.currentWidget()), None)

    def commands(self) -> dict[str, Callable[[], object]]:
        """What the menus may do just now: the window's own commands, and those of its page."""
        own: dict[str, Callable[[], object]] = {
            "new_run": self.ask_new_run,
            "attach": self.ask_attach,
            "open_file": lambda: self.open_several(opening.ask_files(self)),
            "open_folder": lambda: self.open_several(opening.ask_folder(self)),
            "open_host": self.ask_host,
            "forget_recent": self._forget_recent,
            "quit": self.close,
            "clock_time": self._toggle_clock_time,
            "next_tab": lambda: self.turn_tab(1),
            "previous_tab": lambda: self.turn_tab(-1),
            "full_screen": self._toggle_full_screen,
        }
        if self.tabs.currentWidget() is self.start_page:
            return own | self._commands_for(self.start_page.runs.all_selected())
        own["close_tab"] = lambda: self.close_tab(self.tabs.currentIndex())
        return own | (self.view.commands() if self.view else {})

    def _commands_for(self, runs: list[ListedRun]) -> dict[str, Callable[[], object]]:
        """What can be done with the runs that are selected on the start page."""
        runs = sorted(runs, key=lambda run: run.created_unix_s)
        places = [run.path for run in runs]
        found: dict[str, Callable[[], object]] = {}
        if 1 <= len(runs) <= 8:
            found["open"] = lambda: self.open_each(places)
        if len(runs) == 1:
            found["annotate"] = lambda: self._ask_label(places[0])
        if len(runs) == 2:
            found["compare"] = lambda: self.compare(places[:1], places[1:])
        if runs and all(run.state not in LIVE_STATES for run in runs):
            found["delete"] = lambda: self._ask_to_delete([(run.name, run.path) for run in runs])
        return found

    def ask_new_run(self, like: Source | None = None) -> None:
        from gpumon.gui.dialogs.new_run import NewRunDialog

        request, host = (like.request, host_of(like)) if like else self._last_launch
        _ask(NewRunDialog(self, request, host), self.show_launched)

    def ask_attach(self) -> None:
        from gpumon.gui.dialogs.attach_dialog import AttachDialog

        _ask(AttachDialog(self), self.show_source)

    def ask_host(self) -> None:
        from gpumon.gui.dialogs.host_runs import HostRunsDialog

        _ask(HostRunsDialog(self), self.show_source)

    def open_several(self, names: list[str]) -> None:
        if len(names) < 2:
            self.open_each(names)
            return
        text = (
            f"Are these {len(names)} parts of one run, such as a tuner's log and a memory CSV of "
            "the same job?"
        )
        ways = {
            "As &one run": lambda: self.open_as_one(names),
            "&Each in a tab": lambda: self.open_each(names),
        }
        question(self, "Open as one run?", text, ways, {}).open()

    def open_each(self, names: Sequence[str]) -> None:
        for name in names:
            self.open_as_one([name])

    def open_as_one(self, names: list[str]) -> OpeningPage:
        page = self._wait_for([[opening.lasting(name) for name in names]])
        page.opened.connect(lambda sources: self._on_opened(sources[0], page))
        return page

    def compare(self, before: list[str], after: list[str]) -> None:
        """Each is opened afresh, so that the comparison outlives their tabs."""
        page = self._wait_for([before, after])
        page.opened.connect(lambda sources: self._show_comparison(sources, page))

    def show_launched(self, source: Source) -> None:
        if source.request.kind != "attached":
            self._last_launch = source.request, host_of(source)
        self.show_source(source)

    def show_source(self, source: Source, instead_of: OpeningPage | None = None) -> None:
        from gpumon.gui.model.run_model import RunModel

        model = RunModel(source)  # first, so that it reads while pyqtgraph is imported
        from gpumon.gui.run.run_view import RunView

        older = self._view_of(place := source.origin.place)
        view = RunView(model, self.start_page.parentWidget())
        model.changed.connect(functools.partial(self._glance_at, view))
        model.answered.connect(self.toast.say)
        view.commands_changed.connect(self._update_menus)
        view.findings.raised.connect(lambda message: self._announce(model, message))
        view.resume_asked.connect(lambda allow_changes: self._resume(view, allow_changes))
        view.results.shards.opened.connect(lambda part: self.open_as_one([part]))
        view.edit_asked.connect(lambda: self.ask_new_run(source))
        view.annotate_asked.connect(lambda: self._ask_label(place))
        view.delete_asked.connect(lambda: self._ask_to_delete([(model.name, place)]))
        names = instead_of.names if instead_of else [place]
        view.header.compare.clicked.connect(lambda: self._ask_baseline(model, names))
        self.views.append(view)
        if host_of(source):
            settings.add_recent([place])
        self.add_page(view, model.name, instead_of)
        if older:
            self.tabs.tabBar().moveTab(self.tabs.indexOf(view), self.tabs.indexOf(older))
            self._remove(older)
        self._glance_at(view)

    def add_page(self, page: QWidget, name: str, waiting: QWidget | None = None) -> None:
        """The page replaces ``waiting``, and stays behind if the user has turned from that."""
        in_front = waiting in (None, self.tabs.currentWidget())
        index = self.tabs.indexOf(waiting) if waiting else -1
        self.tabs.insertTab(index, page, menu_text(name[:_NAME_LENGTH]))
        if in_front:
            self.tabs.setCurrentWidget(page)
            page.setFocus()
        if waiting:
            self._remove(waiting)

    def close_tab(self, index: int) -> None:
        page = self.tabs.widget(index)
        models = [view.model for view in self.views if view is page]
        if page and page is not self.start_page and may_leave(self, models):
            self._remove(page)

    def turn_tab(self, step: int) -> None:
        self.tabs.setCurrentIndex((self.tabs.currentIndex() + step) % self.tabs.count())

    def closeEvent(self, event: QCloseEvent) -> None:
        event.setAccepted(may_leave(self, [view.model for view in self.views]))
        if event.isAccepted():
            settings.remember("geometry", self.saveGeometry())
            self.tray.hide()
            for view in self.views:
                view.model.close()
            for sources in self._comparisons.values():
                opening.close_all(sources)

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange and self.centralWidget():
            self._label_tabs()
            for comparison in self._comparisons:
                comparison.apply_theme()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if opening.dropped_names(event.mimeData()):
            event.setDropAction(Qt.DropAction.CopyAction)  # after a move, the sender deletes it
            event.accept()
            self.toast.say("Drop to open")

    def dragLeaveEvent(self, event: QDragLeaveEvent) -> None:
        self.toast.hide()

    def dropEvent(self, event: QDropEvent) -> None:
        event.setDropAction(Qt.DropAction.CopyAction)
        event.accept()
        self.toast.hide()
        self.open_several(opening.dropped_names(event.mimeData()))

    def _perform(self, name: str) -> None:
        if command := self.commands().get(name):
            command()
        self._update_menus()

    def _update_menus(self) -> None:
        checked = ["clock_time"] if self._shows_clock_time else []
        if view := self.view:
            checked += ["workers"] * view.shows_workers
        is_paused = view is not None and view.model.state.state == "paused"
        commands = self.commands()
        self.menus.update(commands, checked, is_paused)
        self.start_page.enable(commands)

    def _toggle_clock_time(self) -> None:
        self._shows_clock_time = is_on = not self._shows_clock_time
        settings.remember("axis", "clock" if is_on else "elapsed")
        for view in self.views:
            view.timeline.set_clock_time(is_on)

    def _toggle_full_screen(self) -> None:
        self.setWindowState(self.windowState() ^ Qt.WindowState.WindowFullScreen)

    def _forget_recent(self) -> None:
        settings.set_recent([])
        self.start_page.list_recent()

    def _wait_for(self, runs: list[list[str]]) -> OpeningPage:
        page = OpeningPage(runs)
        page.close_asked.connect(lambda: self._remove(page))
        self.add_page(page, opening.short_name(page.names))
        page.start()
        return page

    def _ask_baseline(self, model: "RunModel", names: list[str]) -> None:
        dialog = BaselineDialog(self, model.name, model.source.origin.place)
        _ask(dialog, lambda name: self.compare([name], names))

    def _show_comparison(self, sources: list[Source], page: OpeningPage) -> None:
        from gpumon.gui.run.compare_view import CompareView

        self._comparisons[view := CompareView(*sources)] = sources
        self.add_page(view, view.title, page)

    def _ask_label(self, place: str) -> None:
        _ask(LabelDialog(self, place), self._on_labelled)

    def _on_labelled(self, origin: Origin) -> None:
        self.start_page.runs.list_again()
        if view := self._view_of(origin.place):
            view.model.source.origin = origin
            view.model.changed.emit()

    def _on_deleted(self, places: list[str], sentence: str) -> None:
        for view in filter(None, map(self._view_of, places)):
            self._remove(view)
        settings.set_recent([each for each in settings.recent() if not {*each} & {*places}])
        self.start_page.list_recent()
        self.start_page.runs.list_again()
        self.toast.say(sentence)

    def _view_of(self, place: str) -> "RunView | None":
        return next((view for view in self.views if view.model.source.origin.place == place), None)

    def _on_opened(self, source: Source, page: OpeningPage) -> None:
        if len(page.names) > 1 or not (
            host_of(source) or (source.origin.is_listed and not source.is_copy)
        ):
            settings.add_recent(page.names)
        view = self._view_of(source.origin.place)
        if view and not view.model.ended:
            source.close()
            self._remove(page)
            self.tabs.setCurrentWidget(view)
        else:  # read it again: it may have grown, or been resumed from elsewhere
            self.show_source(source, page)

    def _remove(self, page: QWidget) -> None:
        for view in [view for view in self.views if view is page]:
            self.views.remove(view)
            self._glances.pop(view, None)
            view.model.close()
            view.destroyed.connect(_collect_soon)
        for comparison in [each for each in self._comparisons if each is page]:
            close = functools.partial(opening.close_all, self._comparisons.pop(comparison))
            in_background(self, close, lambda _: None, self.toast.say)
        self.tabs.removeTab(self.tabs.indexOf(page))
        page.blockSignals(isinstance(page, OpeningPage))  # it may yet finish, before it is deleted
        page.deleteLater()
        self._label_tabs()

    def _resume(self, view: "RunView", allow_changes: bool) -> None:
        folder, place = view.model.source.own_folder, view.model.source.origin.place

        def resume() -> Source:
            if folder is None:
                from gpumon.launch.remote_machine import resume_remote

                return resume_remote(place, allow_changes)
            return resuming.resume(folder, allow_changes)

        in_background(view, resume, self.show_launched, view.refusal.say)

    def _on_turned(self) -> None:
        page = self.tabs.currentWidget()
        name = self.tabs.tabText(self.tabs.currentIndex()).replace("&&", "&")
        self.setWindowTitle("gpumon" if page is self.start_page else f"{name} – gpumon")
        if (view := self.view) and view.header.isAncestorOf(view.focusWidget() or view):
            view.setFocus()  # Qt chose its first button, so that Space would pause the run
        self._update_menus()

    def _glance_at(self, view: "RunView") -> None:
        if view in self.views and (glance := Glance.of(view.model)) != self._glances.get(view):
            self._glances[view] = glance
            self._label_tabs()

    def _label_tabs(self) -> None:
        names = Counter(glance.name for glance in self._glances.values())
        for view, glance in self._glances.items():
            index, place = self.tabs.indexOf(view), view.model.source.origin.place
            which = f" · {opening.short_name([place])[-11:]}" if names[glance.name] > 1 else ""
            text, tone = menu_text(glance.name[:_NAME_LENGTH] + which), glance.tone
            look = f"{text} {tone} {theme.current().window}"
            if self.tabs.tabBar().tabData(index) != look:  # setting either repaints the window
                self.tabs.tabBar().setTabData(index, look)
                self.tabs.setTabText(index, text)
                # There is always one, or the close button would move as a run ends.
                self.tabs.setTabIcon(index, dot_icon("outline" if tone == "plain" else tone))
            self.tabs.setTabToolTip(index, tooltip(f"{glance.name}: {glance.words}\n{place}"))
        self._on_turned()
        self.tray.list_runs(
            [
                (glance, functools.partial(self.tabs.setCurrentWidget, view))
                for view, glance in self._glances.items()
                if glance.is_live
            ]
        )

    def _announce(self, model: "RunModel", message: str) -> None:
        """A backend on this machine notifies the desktop where it can, and so needs no window."""
        QApplication.alert(self)
        if not (model.source.path and shutil.which("notify-send")):
            self.tray.announce(model.name, message)


def _ask(dialog: FormDialog, take: Callable[[Any], object]) -> None:
    dialog.submitted.connect(take)
    dialog.show()


def _collect_soon() -> None:
    """A closed run is in reference cycles, and may hold hundreds of MiB and a temporary folder."""
    QTimer.singleShot(500, gc.collect)
