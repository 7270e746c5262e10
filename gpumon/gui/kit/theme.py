"""Colours, light and dark."""

import zlib
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from string import Template

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QPalette
from PySide6.QtWidgets import QApplication

from gpumon.gui.kit import settings
from gpumon.state import processes

RESOURCES = Path(str(import_module("gpumon.resources").__file__)).parent


@dataclass(frozen=True)
class Theme:
    window: str
    surface: str
    stripe: str
    border: str
    outline: str
    field: str
    """The edge of something to type in or tick."""
    selection: str
    text: str
    muted: str
    accent: str
    on_accent: str
    good: str
    good_tint: str
    warn: str
    warn_tint: str
    bad: str
    bad_tint: str
    main: str
    """A job's main process."""
    compilers: str
    backend: str
    spare: str
    helpers: str
    series: tuple[str, ...]
    """Okabe and Ito's hues, moved until all processes differ for each kind of colour blindness."""
    bands: tuple[str, str, str, str]
    """Tensors, waiting blocks, cache, and memory outside the allocator."""

    def nth(self, index: int) -> str:
        return self.series[index % len(self.series)]

    def worker(self, number: int) -> str:
        return self.nth(number - 1)

    def process(self, series: str) -> str:
        """The one colour of a ``ProcessState.series``, or of the total."""
        number = series.rpartition(" ")[2]
        if number.isdecimal() and series == processes.worker_series(int(number)):
            return self.worker(int(number))
        named = {
            processes.TOTAL: self.text,
            processes.MAIN: self.main,
            processes.COMPILERS: self.compilers,
            processes.OWN: self.backend,
            processes.SPARE: self.spare,
            processes.HELPERS: self.helpers,
        }
        return named.get(series) or self.nth(zlib.crc32(series.encode(errors="replace")))


LIGHT = Theme(
    window="#f3f5f8",
    surface="#ffffff",
    stripe="#f8f9fb",
    border="#dde2e9",
    outline="#c2c9d4",
    field="#848e9e",
    selection="#dfeafb",
    text="#1b2330",
    muted="#5a6576",
    accent="#1766cf",
    on_accent="#ffffff",
    good="#116b45",
    good_tint="#d8f2e4",
    warn="#855400",
    warn_tint="#fdf0d0",
    bad="#b92525",
    bad_tint="#fde5e3",
    main="#7e1ca3",
    compilers="#5a3a0b",
    backend="#6c6e5c",
    spare="#8c94a4",
    helpers="#215657",
    series=("#2b6eb3", "#d08304", "#149a70", "#a33f8a", "#0099fa", "#c35c1d", "#5437d2", "#5d5702"),
    bands=("#6aa5dc", "#eeb45a", "#a5d8b4", "#e6e8ec"),
)
DARK = Theme(
    window="#14181f",
    surface="#1c222b",
    stripe="#202731",
    border="#2d3541",
    outline="#434d5c",
    field="#667286",
    selection="#2a3b55",
    text="#e4e8ee",
    muted="#9ea9ba",
    accent="#5ba3f7",
    on_accent="#0c1522",
    good="#63d6a0",
    good_tint="#17382b",
    warn="#f2bf5c",
    warn_tint="#3a2f16",
    bad="#ff8d85",
    bad_tint="#42211f",
    main="#b74ed5",
    compilers="#9a814f",
    backend="#97a471",
    spare="#5f7281",
    helpers="#409683",
    series=("#29a4c9", "#f1a522", "#3fd19b", "#e46ba6", "#8371ff", "#ee4d14", "#c58bff", "#e7d83a"),
    bands=("#2f62a0", "#b47d26", "#3a8a6c", "#39414d"),
)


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
    is_dark = choice == "dark"
    if choice == "system":
        scheme = application.styleHints().colorScheme()
        is_unknown = scheme == Qt.ColorScheme.Unknown
        is_dark = (
            application.property("began_dark") if is_unknown else scheme == Qt.ColorScheme.Dark
        )
    apply(application, DARK if is_dark else LIGHT)
