"""Whose code a stack is in: the user's, an installed library's, or Python's and gpumon's own."""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import importlib.metadata
import itertools
import linecache
import mmap
import os
import re
from typing import Any, Optional

Json = dict[str, Any]
Frame = tuple[str, Optional[int], str]
Release = tuple[str, str]
"""A package's name and version."""

_MAX_SEARCHED_BYTES = 32 << 20
_MAX_TEXT = 20_000  # gpumon hides secrets in it, and then cuts it much shorter
_INNER_FRAMES, _OUTER_FRAMES = 24, 8
_INNER_NATIVE, _OUTER_NATIVE = 8, 4
_FEW_LINES, _MOST, _NEARLY_ALL = 3, 0.8, 0.9
_WORKERS = "/gpumon/worker/"
_GPUMONS = re.compile(f"/_gpumon_probe/|{_WORKERS}")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_GENERATED = re.compile(r"/torchinductor_[^/]*/|^<")
_BINDINGS = ("pybind11::", "nanobind::", "std::")
_WRAPPERS = re.compile(r"wrap|decorat|^inner$")
_NAMELESS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "")
_NATIVE: Frame = ("<native>", None, "a thread that runs no Python")


class Code:
    def __init__(self, about: Json) -> None:
        self._standard, self._cwd = about["standard"] + "/", about["cwd"]
        self._loaded = about["loaded"]
        self._packages: dict[str, importlib.metadata.Distribution] = {}
        """By the path of each top-level module."""
        for each in importlib.metadata.distributions(path=about["path"]):
            with contextlib.suppress(Exception):  # one that is damaged
                lines = (each.read_text("RECORD") or "").splitlines()
                if not lines and _INSTALLED.search(str(each.locate_file("x"))):  # conda, or apt
                    lines = (each.read_text("top_level.txt") or each.metadata["Name"]).split()
                for top in {re.split("[/,]", line)[0] for line in lines}:
                    self._packages.setdefault(str(each.locate_file(top)), each)

    @functools.cache  # noqa: B019 (there is one, for the life of the process)
    def library_of(self, file: str) -> Release | None:
        while len(file) > 1 and file not in self._packages and not _GPUMONS.search(file):
            file = os.path.dirname(file)
        return _release(self._packages[file]) if file in self._packages else None

    @functools.cache  # noqa: B019
    def is_users(self, file: str) -> bool:
        """A built-in spec stands for the user's."""
        is_others = any(each.search(file) for each in (_INSTALLED, _GENERATED, _GPUMONS))
        is_others |= file.startswith(self._standard) or bool(self.library_of(file))
        return "/gpumon/kernels/" in file or not is_others

    def site_of(self, stack: tuple[Frame, ...]) -> Frame | None:
        """None for what the inspector allocated itself."""
        if any("/_gpumon_probe/inspector/" in file for file, _, _ in stack):
            return None
        choices = (
            f for test in (self.is_users, self.library_of, bool) for f in stack if test(f[0])
        )
        return next(choices, _NATIVE)

    def entry_of(self, stack: tuple[Frame, ...]) -> Frame | None:
        """The outermost call in a library, of a stack that has no line of the user's."""
        if any(self.is_users(file) for file, _, _ in stack):
            return None
        return next((frame for frame in reversed(stack) if self.library_of(frame[0])), None)

    def trunk(self, rises: list[tuple[tuple[Frame, ...], int]]) -> Frame | None:
        """Where a library keeps whole structures, many of its lines grow a little.

        This is the innermost call that those are under. None if a few lines explain the growth.
        """
        at = collections.Counter[Any]()
        for stack, rise in rises:
            at[self.site_of(stack)] += rise
        trunk, total = None, sum(at.values())
        if sum(rise for _, rise in at.most_common(_FEW_LINES)) >= _MOST * total:
            return None
        for depth, frame in enumerate(reversed(max(rises, key=lambda each: each[1])[0]), 1):
            rises = [(s, rise) for s, rise in rises if len(s) >= depth and s[-depth] == frame]
            if sum(rise for _, rise in rises) < _NEARLY_ALL * total:
                break
            if self.library_of(frame[0]) and not _WRAPPERS.search(frame[2]):
                trunk = frame
        return trunk

    def library_called(self, stack: tuple[Frame, ...], native: list[str]) -> Release | None:
        """By the user's innermost line: through Python frames, or else ``native`` functions."""
        inner = itertools.takewhile(lambda frame: not self.is_users(frame[0]), stack)
        if libraries := [each for frame in inner if (each := self.library_of(frame[0]))]:
            return libraries[-1]
        if not (names := re.findall(r"\w+", re.split("[(<]", native[-1])[0]) if native else []):
            return None
        # memray does not say which file a function is in. C++ spells a name with its length.
        symbol = f"{len(names[-1])}{names[-1]}" if "(" in native[-1] else f"{names[-1]}\0"
        owners = set()
        for path in filter(self.library_of, self._loaded):
            with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
                size = min(os.path.getsize(path), _MAX_SEARCHED_BYTES)
                if mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ).find(symbol.encode()) >= 0:
                    owners.add(self.library_of(path))
        return owners.pop() if len(owners) == 1 else None

    def call(self, frame: Frame, is_site: bool = False) -> Json:
        file, line, function = frame
        if not line or file.startswith("<"):
            return {"file": file, "line": line or None, "function": function}
        file = os.path.join(self._cwd, file)
        if function in _NAMELESS:
            spans = (each for each in _functions_in(file) if each[0] <= line <= each[1])
            function = max(spans, default=(0, 0, "<module>"))[2]
        text = linecache.getline(file, line).strip() if is_site or self.is_users(frame[0]) else ""
        return {"file": file, "line": line, "function": function, "text": text[:_MAX_TEXT]}

    def calls(self, stack: tuple[Frame, ...]) -> list[Json]:
        """Of a deep stack, the innermost calls and the user's own."""
        began = max((n for n, f in enumerate(stack) if _WORKERS in f[0]), default=len(stack))
        shown = [frame for frame in stack[:began] if not _GPUMONS.search(frame[0])]
        outer = [frame for frame in shown[_INNER_FRAMES:] if self.is_users(frame[0])]
        return [self.call(frame) for frame in shown[:_INNER_FRAMES] + outer[:_OUTER_FRAMES]]


def native_calls(symbols: list[str]) -> list[Json]:
    """Of many, those that allocate and those that Python called."""
    names = [name for name, _ in itertools.groupby(map(plain_name, symbols))]
    while names and names[-1].startswith(_BINDINGS):
        names.pop()
    if len(names) > _INNER_NATIVE + _OUTER_NATIVE + 1:
        names[_INNER_NATIVE:-_OUTER_NATIVE] = ["…"]
    return [{"file": "<native>", "line": None, "function": name} for name in names]


def plain_name(symbol: str) -> str:
    """A C++ function without its types, which can fill a screen."""
    if mangled := re.match(r"_ZNK?(.*)", symbol):  # one too long for memray to demangle
        parts, rest = [], mangled[1]
        while length := re.match(r"\d+", rest):
            parts.append(rest[length.end() :][: int(length[0])])
            rest = rest[length.end() + int(length[0]) :]
        return "::".join(parts) or symbol
    name, count = symbol.replace("(anonymous namespace)::", ""), 1
    while count:
        name, count = re.subn(r"<[^<>]*>|\([^()]*\)|\{[^{}]*\}::|\[\w+[: ].*?\]", "", name)
    names = re.findall(r"[\w:~.]*operator(?: new| delete)?\S*|\S*::\S+", name)
    return names[-1] if names else name.strip()


@functools.cache
def _release(package: importlib.metadata.Distribution) -> Release | None:
    with contextlib.suppress(Exception):  # one that is damaged
        about = package.metadata
        if about["Name"] and about["Version"]:
            return about["Name"], about["Version"]
    return None


@functools.cache
def _functions_in(file: str) -> list[tuple[int, int, str]]:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError, RecursionError):
        return []
    functions = (
        each for each in nodes if isinstance(each, (ast.FunctionDef, ast.AsyncFunctionDef))
    )
    return [(each.lineno, each.end_lineno or 0, each.name) for each in functions]
