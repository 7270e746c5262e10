"""Whose code a stack is in: the user's, an installed library's, or Python's and gpumon's own."""

from __future__ import annotations

import ast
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
_GPUMONS = re.compile(r"/_gpumon_probe/|/gpumon/worker/")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_GENERATED = re.compile(r"/torchinductor_[^/]*/|^<")
_NAMELESS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "")
_NATIVE: Frame = ("<native>", None, "a thread that runs no Python")


class Code:
    def __init__(self, about: Json) -> None:
        self._standard, self._cwd = about["standard"] + "/", about["cwd"]
        self._loaded = about["loaded"]
        self._packages: dict[str, Release] = {}
        """By the path of each top-level module."""
        for each in importlib.metadata.distributions(path=about["path"]):
            with contextlib.suppress(Exception):  # one that is damaged
                lines = (each.read_text("RECORD") or "").splitlines()
                if not lines and _INSTALLED.search(
                    str(each.locate_file("x"))
                ):  # as by conda or apt
                    lines = (each.read_text("top_level.txt") or each.metadata["Name"]).split()
                release = each.metadata["Name"], each.version
                for top in {re.split("[/,]", line)[0] for line in lines}:
                    self._packages.setdefault(str(each.locate_file(top)), release)

    @functools.cache  # noqa: B019 (there is one, for the life of the process)
    def library_of(self, file: str) -> Release | None:
        while len(file) > 1 and file not in self._packages and not _GPUMONS.search(file):
            file = os.path.dirname(file)
        return self._packages.get(file)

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

    def call(self, frame: Frame) -> Json:
        file, line, function = frame
        if not line or file.startswith("<"):
            return {"file": file, "line": line or None, "function": function}
        file = os.path.join(self._cwd, file)
        if function in _NAMELESS:
            spans = (each for each in _functions_in(file) if each[0] <= line <= each[1])
            function = max(spans, default=(0, 0, "<module>"))[2]
        text = linecache.getline(file, line).strip() if self.is_users(frame[0]) else ""
        return {"file": file, "line": line, "function": function, "text": text[:_MAX_TEXT]}

    def calls(self, stack: tuple[Frame, ...]) -> list[Json]:
        """Of a deep stack, the innermost calls and the user's own."""
        shown = [frame for frame in stack if not _GPUMONS.search(frame[0])]
        outer = [frame for frame in shown[_INNER_FRAMES:] if self.is_users(frame[0])]
        return [self.call(frame) for frame in shown[:_INNER_FRAMES] + outer[:_OUTER_FRAMES]]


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
