"""Which theme is in force, and putting it into force."""

from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from string import Template

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QPalette
from PySide6.QtWidgets import QApplication

from gpumon.gui.kit import settings
from gpumon.views.colours import DARK, LIGHT, Theme

RESOURCES = Path(str(import_module("gpumon.resources").__file__)).parent


def current() -> Theme:
    """The application's palette is the one record of which theme is in force."""
    return DARK if QApplication.palette().window().color().lightness() < 128 else LIGHT


def apply(application: QApplication, theme: Theme) -> None:
    role = QPalette.ColorRole
    palette = QPalette(QColor(theme.surface), QColor(theme.window))
    for colour, roles in (
        (theme.text, (role.WindowText, role.Text, role.ButtonText, role.ToolTipText)),
        (theme.text, (role.HighlightedText,)),
        (theme.surface, (role.Base, role.ToolTipBase)),
        (theme.stripe, (role.AlternateBase,)),
        (theme.selection, (role.Highlight,)),
        (theme.muted, (role.PlaceholderText,)),
        (theme.accent, (role.Link, role.Accent)),
    ):
        for each in roles:
            palette.setColor(each, QColor(colour))
    for each in (role.WindowText, role.Text, role.ButtonText):
        palette.setColor(QPalette.ColorGroup.Disabled, each, QColor(theme.field))
    application.setPalette(palette)
    sheet = Template((RESOURCES / "style.qss").read_text(encoding="utf-8"))
    application.setStyleSheet(sheet.substitute(asdict(theme), folder=RESOURCES.as_posix()))


def chosen() -> str:
    """``light``, ``dark`` or ``system``."""
    choice = settings.text("theme")
    return choice if choice in ("light", "dark") else "system"


def choose(choice: str) -> None:
    settings.remember("theme", choice)
    _match(choice)


def follow_choice(application: QApplication) -> None:
    # A desktop that names no scheme still has a palette, until ours replaces it.
    application.setProperty("began_dark", current() is DARK)
    application.styleHints().colorSchemeChanged.connect(lambda: _match(chosen()))
    _match(chosen())


def _match(choice: str) -> None:
    application = QApplication.instance()
    assert isinstance(application, QApplication)
    scheme = application.styleHints().colorScheme()
    if choice != "system":
        is_dark = choice == "dark"
    elif scheme == Qt.ColorScheme.Unknown:
        is_dark = application.property("began_dark")
    else:
        is_dark = scheme == Qt.ColorScheme.Dark
    apply(application, DARK if is_dark else LIGHT)
