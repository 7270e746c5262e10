"""The filter of a table of trials: words to look for, and terms such as ``time<2ms``."""

import math
import re
from typing import NamedTuple

from gpumon.errors import InputError

HELP = (
    "Trials that fit every term, such as:  matmul GROUP_M=1 M>=512 time<2ms status!=ok\n"
    "A name is a parameter, a part of the shape, or a column. = != < <= > >= compare it.\n"
    'Any other word, or "quoted text", is looked for in the whole row.'
)
_SIZES = {"": 1.0, "b": 1.0} | {
    letter + rest: 1024.0**power
    for power, letter in enumerate("kmgt", 1)
    for rest in ("", "b", "ib")
}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "": 1.0}
_SECONDS |= {"m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_MS = {unit: 1000 * seconds for unit, seconds in _SECONDS.items()} | {"": 1.0}
_EXAMPLES = {"": "a number", "ms": "a time, such as 2ms", "mib": "a size, such as 64M"}

NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_SPACED_UNIT = r"(?:(?<=[0-9])\s+(?:[nuµm]?s|min|h|[kmgt]i?b)(?=\s+[^\s<>=!]|\s*$))?"
_TERM = re.compile(
    r"""(?P<name>(?:gpu\s+(?=left|peak)|timed\s+(?=by))?[^\s<>=!"]*)\s*(?P<sign>[<>=]+|![<>=]+)"""
    r"""(?:\s+(?![^\s<>=!]+[<>=!]))?"""
    rf"""(?P<value>"[^"]*"?|'[^']*'|\[[^=]*\]|out\ of\ \w+|\S*{_SPACED_UNIT}),?"""
    r"""|"(?P<quoted>[^"]*)"?|(?P<word>\S+)""",
    re.IGNORECASE,
)


class Figure(NamedTuple):
    """A column of numbers: a trial's field, or that times ``per_ms`` over the trial's time."""

    field: str
    units: dict[str, float] = {"": 1.0}  # noqa: RUF012
    per_ms: float | None = None


FIGURES = {
    "trial": Figure("trial"),
    "at": Figure("time_s", _SECONDS),
    "time": Figure("time_ms", _MS),
    "spread": Figure("spread_ms", {"": 1.0, "%": 1.0}, 50),
    "tflops": Figure("flops", per_ms=1e-9),
    "gb/s": Figure("bytes", per_ms=1e-6),
    "compile": Figure("compile_ms", _MS),
    "registers": Figure("registers"),
    "spills": Figure("spill_bytes", _SIZES),
    **{
        name: Figure(f"{name}_bytes", _SIZES)
        for name in ("shared", "left", "peak", "gpu_left", "gpu_peak")
    },
    "shard": Figure("shard"),
    "worker": Figure("worker"),
}
TEXTS = ("kernel", "status", "host")
_EXPORTED = {each.field: each for each in FIGURES.values() if not each.per_ms}


class Term(NamedTuple):
    """With no name and sign, ``value`` is a word to look for. It is in lower case."""

    name: str
    sign: str
    value: str

    def __str__(self) -> str:
        return "".join(self)

    @property
    def column(self) -> str:
        return "_".join(self.name.lower().split())

    @property
    def figure(self) -> Figure | None:
        return FIGURES.get(self.column) or _EXPORTED.get(self.column)

    def number(self, units: dict[str, float] | None = None) -> tuple[float, float]:
        """The value, and how far from it a figure may be that is shown the same."""
        units = units or {"": 1.0}
        if units is _SECONDS and re.fullmatch(r"[0-9]{1,6}(:[0-9]{2}){1,2}", self.value):
            return sum(int(n) * 60**at for at, n in enumerate(self.value.split(":")[::-1])), 1
        digits = re.sub(r"(?<=[0-9]),(?=[0-9]{3})", "", self.value)
        found = re.fullmatch(rf"({NUMBER})\s*(.*)", digits)
        if not found or found[2] not in units or not math.isfinite(number := float(found[1])):
            wanted = next(text for unit, text in reversed(_EXAMPLES.items()) if unit in units)
            raise InputError(f"{self}: {self.name} is compared with {wanted}.")
        last_digit = min(1, 10 ** (math.floor(math.log10(abs(number))) - 2)) if number else 0
        return number * units[found[2]], last_digit / 2 * units[found[2]]

    def unknown(self) -> InputError:
        columns = ", ".join((*TEXTS, *FIGURES)).replace("_", " ")
        return InputError(
            f"{self}: no trial has a parameter or shape called {self.name}.\n"
            f"The columns are {columns}."
        )


def parse(text: str) -> list[Term]:
    terms = []
    for found in _TERM.finditer(text):
        if not found["sign"]:
            terms.append(Term("", "", (found["word"] or found["quoted"]).lower()))
            continue
        value, sign = found["value"].rstrip(","), found["sign"].replace("==", "=")
        term = Term(found["name"], sign, value.strip("\"'").lower())
        if not term.name:
            raise InputError(f'{term} lacks a name, as in time<2ms. To look for it, type "{term}".')
        if sign not in ("=", "!=", "<", "<=", ">", ">="):
            raise InputError(f"{term}: {sign} is not one of = != < <= > >=.")
        if not value:
            raise InputError(f"{term} lacks a value.")
        terms.append(term)
    return terms
