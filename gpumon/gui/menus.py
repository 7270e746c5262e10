"""The menu bar. An item names a command, and the window says which commands it has just now."""

import functools
from collections.abc import Callable, Container

from PySide6.QtCore import QObject, Signal
from PySide6.QtGui import QAction, QActionGroup, QKeySequence
from PySide6.QtWidgets import QMainWindow, QMenu

from gpumon.gui.dialogs.help_dialogs import ShortcutsDialog, about_box
from gpumon.gui.kit import settings, theme
from gpumon.gui.kit.widgets import menu_text

_PAGE_KEYS = {
    "Summary": "Ctrl+1",
    "Timeline": "Ctrl+2",
    "GPUs": "Ctrl+3",
    "Trials": "Ctrl+4",
    "Memory": "Ctrl+5",
    "Log": "Ctrl+6",
    "Events": "Ctrl+7",
    "Output": "Ctrl+8",
    "About": "Ctrl+9",
}
_THEMES = {"system": "Follow the &system", "light": "&Light", "dark": "&Dark"}


class Menus(QObject):
    chosen = Signal(str)
    """Carries the name of a command."""
    recent_chosen = Signal(list)
    """Carries the names of the sources that were opened together."""

    def __init__(self, window: QMainWindow) -> None:
        super().__init__(window)
        self.items: dict[str, QAction] = {}
        """By the names of their commands."""
        self.menus = [window.menuBar().addMenu(t) for t in ("&File", "&Run", "&View", "&Help")]
        file, run, view, help_menu = self.menus
        self._fill_file(file)
        self._fill_run(run)
        self._fill_view(view)
        _add(help_menu, "&Shortcuts", "F1", lambda: ShortcutsDialog(window, self.menus).show())
        about = _add(help_menu, "&About gpumon", "", lambda: about_box(window).open())
        about.setMenuRole(QAction.MenuRole.AboutRole)
        self.opening = QMenu(window)
        """The ways to open something, for the start page's button."""
        self.opening.addActions([self.items[f"open_{what}"] for what in ("file", "folder", "host")])

    def update(self, available: Container[str], checked: Container[str], is_paused: bool) -> None:
        for name, action in self.items.items():
            action.setEnabled(name in available)
            action.setChecked(name in checked)
        self.items["pause"].setText("&Continue" if is_paused else "&Pause")
        self._pages.setEnabled(any(name in available for name in _PAGE_KEYS))

    def _fill_file(self, menu: QMenu) -> None:
        self._item(menu, "&New run…", "Ctrl+N", "new_run")
        self._item(menu, "&Attach…", "Ctrl+Shift+A", "attach")
        menu.addSeparator()
        self._item(menu, "&Open file…", "Ctrl+O", "open_file")
        self._item(menu, "Open &folder…", "Ctrl+Shift+O", "open_folder")
        self._item(menu, "Open on another &host…", "Ctrl+L", "open_host")
        self.recent = menu.addMenu("Open &recent")
        self.recent.aboutToShow.connect(self._list_recent)
        menu.addSeparator()
        self._item(menu, "&Export…", "Ctrl+E", "export")
        self._item(menu, "Co&mpare with…", "Ctrl+D", "compare")
        menu.addSeparator()
        self._item(menu, "&Close tab", "Ctrl+W", "close_tab")
        self._item(menu, "&Quit", "Ctrl+Q", "quit").setMenuRole(QAction.MenuRole.QuitRole)

    def _fill_run(self, menu: QMenu) -> None:
        self._item(menu, "&Pause", "Ctrl+P", "pause")
        self._item(menu, "Restart &workers", "Ctrl+R", "restart_workers")
        self._item(menu, "Restart &job…", "Ctrl+Shift+R", "restart_job")
        self._item(menu, "Set &Max RSS", "Ctrl+Shift+M", "cap")
        menu.addSeparator()
        self._item(menu, "&Detach", "", "detach")
        self._item(menu, "&Stop", "Ctrl+.", "stop")
        self._item(menu, "&Resume", "F5", "resume")
        self._item(menu, "Log &in to its host", "", "log_in")
        menu.addSeparator()
        self._item(menu, "Run &again…", "", "again")
        self._item(menu, "&Name and note…", "F2", "annotate")
        self._item(menu, "De&lete…", "", "delete")

    def _fill_view(self, menu: QMenu) -> None:
        self._item(menu, "Zoom &in", "Ctrl++, Ctrl+=", "zoom_in").setAutoRepeat(True)
        self._item(menu, "Zoom &out", "Ctrl+-", "zoom_out").setAutoRepeat(True)
        self._item(menu, "Fo&llow the run", "Ctrl+End", "follow")
        self._item(menu, "Show &all", "Ctrl+0", "show_all")
        self._item(menu, "&Clear the selection", "Esc", "clear_stretch")
        self._item(menu, "Time of &day on the axis", "Ctrl+T", "clock_time").setCheckable(True)
        menu.addSeparator()
        self._item(menu, "&Filter", "Ctrl+F", "filter")
        self._pages = menu.addMenu("&Go to")
        for name, keys in _PAGE_KEYS.items():
            self._item(self._pages, name, keys, name)
        self._item(menu, "&Workers panel", "F9", "workers").setCheckable(True)
        self._item(menu, "Next &pane", "F6", "next_pane")
        self._item(menu, "&Reset the layout", "", "reset_layout")
        menu.addSeparator()
        self._item(menu, "&Next tab", "Ctrl+PgDown, Ctrl+Tab", "next_tab")
        self._item(menu, "Pre&vious tab", "Ctrl+PgUp, Ctrl+Shift+Tab", "previous_tab")
        self._item(menu, "F&ull screen", "F11", "full_screen")
        menu.addSeparator()
        themes, group = menu.addMenu("&Theme"), QActionGroup(self)
        self.themes: dict[str, QAction] = {}
        for choice, text in _THEMES.items():
            action = _add(themes, text, "", functools.partial(theme.choose, choice))
            action.setCheckable(True)
            action.setChecked(choice == theme.chosen())
            self.themes[choice] = group.addAction(action)

    def _item(self, menu: QMenu, text: str, keys: str, name: str) -> QAction:
        self.items[name] = _add(menu, text, keys, lambda: self.chosen.emit(name))
        return self.items[name]

    def _list_recent(self) -> None:
        self.recent.clear()
        entries = settings.recent()
        for names in entries:
            text = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            text = menu_text(text if len(text) < 80 else f"…{text[-78:]}")
            _add(self.recent, text, "", functools.partial(self.recent_chosen.emit, names))
        self.recent.addSeparator()
        clear = _add(self.recent, "&Clear the list", "", lambda: self.chosen.emit("forget_recent"))
        clear.setEnabled(bool(entries))


def _add(menu: QMenu, text: str, keys: str, handler: Callable[[], object]) -> QAction:
    action = menu.addAction(text)
    action.triggered.connect(lambda: handler())
    action.setShortcuts([QKeySequence(each) for each in keys.split(", ") if each])
    action.setAutoRepeat(False)
    return action
