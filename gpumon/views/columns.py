"""A table's columns, with no toolkit. The terminal, the page and the window each lay them out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from gpumon.units import format_size

Row = TypeVar("Row")
BLANKS = ("", "–")


@dataclass(frozen=True)
class Column(Generic[Row]):
    header: str
    text: Callable[[Row], str]
    number: Callable[[Row], float | None] | None = None
    """With a number, the column is aligned right and sorts by that."""
    tone: Callable[[Row], str | None] | None = None
    """The name of a colour of the theme."""
    optional: bool = False
    """The window hides it until a row has something in it. A report hides every empty column."""
    help: str = ""
    bar: Callable[[Row], float | None] | None = None
    """The share of the cell to fill. If any is over 1, all are shares of the greatest."""
    swatch: Callable[[Row], str | None] | None = None
    """The series whose colour goes before the text."""
    order: Callable[[Row], float] | None = None
    """What a column of text sorts by, if not by the alphabet."""
    long: Literal["values", "prose"] | None = None
    """What it holds, if that may be too long for its row."""
    in_reports: bool = True
    brief: Callable[[Row], str] | None = None
    """What the window shows in place of the text, which is then its tooltip."""


def figure(
    header: str,
    number: Callable[[Row], float | None],
    show: Callable[[float], str] = format_size,
    *,
    unknown: str = "–",
    optional: bool = False,
    help: str = "",
    bar: Callable[[Row], float | None] | None = None,
    in_reports: bool = True,
) -> Column[Row]:
    """A column that shows the number by which it sorts."""

    def text(row: Row) -> str:
        value = number(row)
        return unknown if value is None else show(value)

    return Column(header, text, number, None, optional, help, bar, in_reports=in_reports)


def share(amount: float | None, whole: float | None) -> float | None:
    return amount / whole if amount and whole else None


@dataclass(frozen=True)
class Grid(Generic[Row]):
    """A table of a report."""

    columns: list[Column[Row]]
    rows: Sequence[Row]
    footnote: str = ""

    def filled(self) -> list[Column[Row]]:
        """The columns that have something to say."""
        return [
            column
            for column in self.columns
            if column.in_reports and any(column.text(row) not in BLANKS for row in self.rows)
        ]
