"""Rows and columns, each made in one call."""

import functools
from typing import NamedTuple

from PySide6.QtWidgets import QBoxLayout, QLayout, QWidget

FLUSH = (0, 0, 0, 0)


class Spring(NamedTuple):
    """Empty room. Several springs share the room by their weights."""

    weight: int = 0


Part = QWidget | QLayout | Spring | int
"""A number is a gap of that many pixels."""


def _box(
    direction: QBoxLayout.Direction,
    *parts: Part,
    of: QWidget | None = None,
    grow: Part | None = None,
    spacing: int = -1,
    margins: tuple[int, int, int, int] | None = None,
) -> QBoxLayout:
    """Lays out the widget ``of``, or else goes in another layout. ``grow`` takes the spare room."""
    box = QBoxLayout(direction, of)
    box.setSpacing(spacing)
    if margins:
        box.setContentsMargins(*margins)
    for part in parts:
        if isinstance(part, QWidget):
            box.addWidget(part, int(part is grow))
        elif isinstance(part, QLayout):
            box.addLayout(part, int(part is grow))
        elif isinstance(part, Spring):
            box.addStretch(part.weight)
        else:
            box.addSpacing(part)
    return box


hbox = functools.partial(_box, QBoxLayout.Direction.LeftToRight)
vbox = functools.partial(_box, QBoxLayout.Direction.TopToBottom)
