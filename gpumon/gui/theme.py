"""Colours, light and dark."""

from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from string import Template

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QPalette
from PySide6.QtWidgets import QApplication

RESOURCES = Path(str(import_module("gpumon.resources").__file__)).parent


@dataclass(frozen=True)
class Theme:
    window: str
    surface: str
    stripe: str
    border: str
    outline: str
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
    series: tuple[str, ...]
    """After Okabe and Ito's palette for colour-blind readers, adjusted to the background."""
    bands: tuple[str, str, str, str]
    """Tensors, waiting blocks, cache, and memory outside the allocator."""

    def nth(self, index: int) -> str:
        return self.series[index % len(self.series)]

    def worker(self, number: int) -> str:
        return self.nth(number - 1)


LIGHT = Theme(
    window="#f3f5f8",
    surface="#ffffff",
    stripe="#f8f9fb",
    border="#dde2e9",
    outline="#c2c9d4",
    selection="#dfeafb",
    text="#1b2330",
    muted="#626d7e",
    accent="#1766cf",
    on_accent="#ffffff",
    good="#116b45",
    good_tint="#d8f2e4",
    warn="#855400",
    warn_tint="#fdf0d0",
    bad="#b92525",
    bad_tint="#fde5e3",
    main="#8e2fb0",
    series=("#0072b2", "#d98a00", "#009e73", "#c0609a", "#3aa5de", "#c85200", "#7a5fd0", "#8a8a00"),
    bands=("#79b4dc", "#eeb45a", "#c5e3d6", "#dcdfe5"),
)
DARK = Theme(
    window="#14181f",
    surface="#1c222b",
    stripe="#202731",
    border="#2d3541",
    outline="#434d5c",
    selection="#2a3b55",
    text="#e4e8ee",
    muted="#96a1b2",
    accent="#5ba3f7",
    on_accent="#0c1522",
    good="#63d6a0",
    good_tint="#17382b",
    warn="#f2bf5c",
    warn_tint="#3a2f16",
    bad="#ff8d85",
    bad_tint="#42211f",
    main="#d9a1ff",
    series=("#56b4e9", "#f0a830", "#2fc79b", "#e08fc0", "#6f8cff", "#f07b3f", "#b39bf5", "#e3d94f"),
    bands=("#2f6f9a", "#b47d26", "#2b5a4d", "#444d5a"),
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
    application.setPalette(palette)
    sheet = Template((RESOURCES / "style.qss").read_text(encoding="utf-8"))
    application.setStyleSheet(sheet.substitute(asdict(theme), folder=RESOURCES.as_posix()))


def follow_system(application: QApplication) -> None:
    def match_scheme() -> None:
        dark = application.styleHints().colorScheme() == Qt.ColorScheme.Dark
        apply(application, DARK if dark else LIGHT)

    application.styleHints().colorSchemeChanged.connect(match_scheme)
    match_scheme()
