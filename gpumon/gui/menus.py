"""The menu bar. An item that acts on a run is enabled by asking the run's tab."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from PySide6.QtCore import QObject
from PySide6.QtGui import QAction, QActionGroup, QKeySequence
from PySide6.QtWidgets import QMenu

from gpumon.gui.dialogs.help_dialogs import ShortcutsDialog, about_box
from gpumon.gui.kit import settings, theme
from gpumon.gui.kit.widgets import menu_text

if TYPE_CHECKING:
    from gpumon.gui.main_window import MainWindow

_TABLES = (
    "Shards",
    "Best",
    "Trials",
    "Parameters",
    "Steps",
    "Findings",
    "Causes",
    "Processes",
    "GPUs",
    "Events",
    "Output",
    "About",
)
_TABLE_KEYS = (
    "Best",
    "Trials",
    "Parameters",
    "Findings",
    "Causes",
    "Processes",
    "Events",
    "Output",
    "About",
)
_THEMES = {"system": "Follow the &system", "light": "&Light", "dark": "&Dark"}


class Menus(QObject):
    def __init__(self, window: "MainWindow") -> None:
        super().__init__(window)
        self._window = window
        self.of_run: dict[str, QAction] = {}
        """By their names in ``RunView.commands``."""
        self.menus = [window.menuBar().addMenu(t) for t in ("&File", "&Run", "&View", "&Help")]
        self.opening = QMenu(window)
        """The ways to open something, for the start page's button."""
        file, run, view, help_menu = self.menus
        self._fill_file(file)
        self._fill_run(run)
        self._fill_view(view)
        self._add(help_menu, "&Shortcuts", "F1", lambda: ShortcutsDialog(window, self.menus).show())
        about = self._add(help_menu, "&About gpumon", "", lambda: about_box(window).open())
        about.setMenuRole(QAction.MenuRole.AboutRole)

    def update(self) -> None:
        window, view = self._window, self._window.view
        commands = view.commands() if view else window.start_commands()
        for name, action in self.of_run.items():
            action.setEnabled(name in commands)
        is_paused = view is not None and view.model.state.state == "paused"
        self.of_run["pause"].setText("&Continue" if is_paused else "&Pause")
        self.of_run["workers"].setChecked(view is not None and view.shows_workers)
        for part in ("plots", "tables"):
            self.of_run[f"only_{part}"].setChecked(view is not None and view.alone == part)
        self._tables.setEnabled(view is not None)
        self._close.setEnabled(window.tabs.currentWidget() is not window.start_page)

    def _fill_file(self, menu: QMenu) -> None:
        window = self._window
        self._add(menu, "&New run…", "Ctrl+N", window.ask_new_run)
        self._add(menu, "&Attach…", "Ctrl+Shift+A", window.ask_attach)
        menu.addSeparator()
        self.opening.addActions(
            [
                self._add(menu, "&Open file…", "Ctrl+O", window.ask_files),
                self._add(menu, "Open &folder…", "Ctrl+Shift+O", window.ask_folder),
                self._add(menu, "Open on another &host…", "Ctrl+L", window.ask_host),
            ]
        )
        self.recent = menu.addMenu("Open &recent")
        self.recent.aboutToShow.connect(self._list_recent)
        menu.addSeparator()
        self._for_run(menu, "&Export…", "Ctrl+E", "export")
        self._for_run(menu, "Co&mpare with…", "Ctrl+D", "compare")
        menu.addSeparator()
        self._close = self._add(
            menu, "&Close tab", "Ctrl+W", lambda: window.close_tab(window.tabs.currentIndex())
        )
        self._add(menu, "&Quit", "Ctrl+Q", window.close).setMenuRole(QAction.MenuRole.QuitRole)

    def _fill_run(self, menu: QMenu) -> None:
        self._for_run(menu, "&Pause", "Ctrl+P", "pause")
        self._for_run(menu, "Restart &workers", "Ctrl+R", "restart_workers")
        self._for_run(menu, "Restart &job", "Ctrl+Shift+R", "restart_job")
        self._for_run(menu, "Set &Max RSS", "Ctrl+Shift+M", "cap")
        menu.addSeparator()
        self._for_run(menu, "&Detach", "", "detach")
        self._for_run(menu, "&Stop", "Ctrl+.", "stop")
        self._for_run(menu, "&Resume", "F5", "resume")
        self._for_run(menu, "Log &in to its host", "", "log_in")
        menu.addSeparator()
        self._for_run(menu, "Run &again…", "", "again")
        self._for_run(menu, "&Name and note…", "F2", "annotate")
        self._for_run(menu, "De&lete…", "", "delete")

    def _fill_view(self, menu: QMenu) -> None:
        window = self._window
        self._for_run(menu, "Zoom &in", "Ctrl++, Ctrl+=", "zoom_in")
        self._for_run(menu, "Zoom &out", "Ctrl+-", "zoom_out")
        self._for_run(menu, "Fo&llow the run", "Ctrl+End", "follow")
        self._for_run(menu, "Show &all", "Ctrl+0", "show_all")
        self._for_run(menu, "&Clear the selection", "Esc", "clear_stretch")
        self.clock_time = self._add(
            menu, "Time of &day on the axis", "Ctrl+T", self._set_clock_time
        )
        self.clock_time.setCheckable(True)
        self.clock_time.setChecked(settings.text("axis") != "elapsed")
        menu.addSeparator()
        self._for_run(menu, "&Filter", "Ctrl+F", "filter")
        self._tables = menu.addMenu("Ta&ble")
        for name in _TABLES:
            keys = f"Ctrl+{_TABLE_KEYS.index(name) + 1}" if name in _TABLE_KEYS else ""
            self._for_run(self._tables, name, keys, name)
        self._for_run(menu, "Plot&s only", "F7", "only_plots").setCheckable(True)
        self._for_run(menu, "Tabl&es only", "F8", "only_tables").setCheckable(True)
        self._for_run(menu, "&Workers panel", "F9", "workers").setCheckable(True)
        self._for_run(menu, "Next &pane", "F6", "next_pane")
        self._for_run(menu, "&Reset the layout", "", "reset_layout")
        menu.addSeparator()
        for text, keys, step in (
            ("&Next tab", "Ctrl+PgDown, Ctrl+Tab", 1),
            ("Pre&vious tab", "Ctrl+PgUp, Ctrl+Shift+Tab", -1),
        ):
            self._add(menu, text, keys, functools.partial(window.turn_tab, step))
        self._add(menu, "F&ull screen", "F11", window.toggle_full_screen)
        menu.addSeparator()
        themes, group = menu.addMenu("&Theme"), QActionGroup(self)
        self.themes: dict[str, QAction] = {}
        for choice, text in _THEMES.items():
            self.themes[choice] = action = self._add(
                themes, text, "", functools.partial(theme.choose, choice)
            )
            action.setCheckable(True)
            action.setChecked(choice == theme.chosen())
            group.addAction(action)

    def _add(self, menu: QMenu, text: str, keys: str, handler: Callable[[], object]) -> QAction:
        action = menu.addAction(text)
        action.triggered.connect(lambda: handler())
        action.setShortcuts([QKeySequence(each) for each in keys.split(", ") if each])
        action.setAutoRepeat(text.startswith("Zoom"))
        return action

    def _for_run(self, menu: QMenu, text: str, keys: str, name: str) -> QAction:
        def perform() -> None:
            view = self._window.view
            if command := (view.commands() if view else self._window.start_commands()).get(name):
                command()
            self.update()

        self.of_run[name] = self._add(menu, text, keys, perform)
        return self.of_run[name]

    def _set_clock_time(self) -> None:
        settings.remember("axis", "clock" if (is_on := self.clock_time.isChecked()) else "elapsed")
        for view in self._window.views:
            view.timeline.set_clock_time(is_on)

    def _list_recent(self) -> None:
        self.recent.clear()
        entries = settings.recent()
        for names in entries:
            text = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            text = menu_text(text if len(text) < 80 else f"…{text[-78:]}")
            self._add(self.recent, text, "", functools.partial(self._window.open_as_one, names))
        self.recent.addSeparator()
        clear = self._add(self.recent, "&Clear the list", "", self._window.forget_recent)
        clear.setEnabled(bool(entries))
