"""Noticing each file of the user's own code at the moment that this process loads it."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import gpumon

_SOURCES = (
    *(".py", ".pyx", ".pxd", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".inc", ".inl", ".f90"),
    *(".cu", ".cuh", ".hip", ".cl", ".ptx", ".metal", ".wgsl", ".glsl", ".comp", ".mlir", ".rs"),
    *(".jinja", ".jinja2", ".j2", ".mako", ".tmpl", ".tpl", ".template", ".in"),
)
_ARCHIVED = re.compile(r"(.+\.(?:zip|pyz|egg|whl))/.+")
_EVENTS = frozenset(("exec", "import", "open", "ctypes.dlopen", "subprocess.Popen", "os.system"))
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_SYSTEM = (
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/include",
    "/usr/local/cuda",
    "/opt/rocm",
)
_CACHES = (".cache", ".triton", "torchinductor_")
_MOST_OWN_FILES = 1000
"""A distribution with more is a library, wherever it was installed from."""
_MOST_READ_BYTES = 64 << 20
_CLOCK_TICK_NS = 20_000_000  # a file's times come from a coarser clock


def digest(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()[:12]


def digest_of(path: Path) -> str:
    about = path.stat()
    if about.st_size > _MOST_READ_BYTES:
        return digest(f"{about.st_size} {about.st_mtime_ns}".encode())
    return digest(path.read_bytes())


@functools.cache
def _published_in(site: Path) -> set[str]:
    """What came from an index, by its top names there. Its version then says what it is."""
    names: set[str] = set()
    for record in site.glob("*.dist-info/RECORD"):
        lines = record.read_text(errors="replace").splitlines()
        if len(lines) > _MOST_OWN_FILES or not record.with_name("direct_url.json").exists():
            names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return names


class LoadedCode:
    """Modules, extensions, shared libraries, and sources that are read or given to a compiler.

    What a candidate generates is left out: it follows from the rest, and may differ by config.
    """

    def __init__(self, spec: Path) -> None:
        """It watches for the rest of the process's life. The spec's own text never changes."""
        self._folder = spec.parent
        self._news: dict[Path, str] = {}
        self._seen: dict[str, tuple[int, int]] = {}
        self._ignored = {str(spec)}
        self._modules: set[str] = set()
        self._launched_ns: int | None = None
        self._is_busy = False
        caches = (os.environ.get(f"{name}_CACHE_DIR") for name in ("TRITON", "TORCHINDUCTOR"))
        own = Path(gpumon.__path__[0])
        self._foreign = tuple(
            f"{each}/" for each in (*_SYSTEM, *caches, own, own.resolve()) if each
        )
        self._stdlib = f"{sysconfig.get_path('stdlib')}/"
        sys.addaudithook(self._hear)

    def take_news(self) -> dict[Path, str]:
        """The digests of what has been loaded since the last call."""
        news, self._news, self._launched_ns = self._news, {}, None
        return news

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or self._is_busy:
            return
        self._is_busy = True
        try:
            with contextlib.suppress(Exception):  # or the user's own call would raise it
                self._note_event(event, arguments)
        finally:
            self._is_busy = False

    def _note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            if not (name := arguments[0].co_filename).startswith("<"):
                self._modules.add(name)
                archive = _ARCHIVED.fullmatch(name)
                self._note(archive[1] if archive and Path(archive[1]).is_file() else name)
        elif event in ("import", "ctypes.dlopen"):
            if name := arguments[1 if event == "import" else 0]:
                self._note(os.fsdecode(name))
        elif event == "open":
            name = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                if name.endswith((*_SOURCES, ".so")):
                    self._ignored.add(name)
            elif name.endswith(_SOURCES) and name not in self._modules:  # tracebacks read those
                self._note(name)
        else:
            command = arguments[1] if event == "subprocess.Popen" else arguments[:1]
            for word in " ".join(map(os.fsdecode, command)).split():
                if word.endswith(_SOURCES):
                    with contextlib.suppress(OSError):
                        self._note(word)
            self._launched_ns = self._launched_ns or time.time_ns() - _CLOCK_TICK_NS

    def _note(self, name: str) -> None:
        name = os.path.abspath(name)  # noqa: PTH100
        if name in self._ignored or not self._is_users(name):
            return
        about = (path := Path(name)).stat()
        if self._launched_ns and about.st_mtime_ns >= self._launched_ns:  # a compiler's output
            self._ignored.add(name)
        elif self._seen.get(name) != (state := (about.st_mtime_ns, about.st_size)):
            self._seen[name], self._news[path] = state, digest_of(path)

    def _is_users(self, name: str) -> bool:
        if name.startswith(self._foreign):
            return False
        for folder in _LIBRARY_FOLDERS:
            before, inside, rest = name.rpartition(f"/{folder}/")
            if inside:
                return rest.partition("/")[0] not in _published_in(Path(before, folder))
        beyond = Path(os.path.relpath(name, self._folder)).parts
        return not name.startswith(self._stdlib) and not any(p.startswith(_CACHES) for p in beyond)
