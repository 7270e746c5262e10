"""Python environments that the user probably means, found without running any of them."""

import contextlib
import os
import shutil
import sys
from pathlib import Path


def is_bundled() -> bool:
    """Whether ``sys.executable`` is PyInstaller's bundle of gpumon, which cannot be a worker."""
    return hasattr(sys, "_MEIPASS")


def _pythons_of(*folders: str | None) -> list[Path]:
    return [Path(folder, "bin", "python").absolute() for folder in folders if folder]


def likely_pythons() -> list[str]:
    """The default comes first: gpumon's own, or for a bundle, the one that is active."""
    pythons = [] if is_bundled() else [Path(sys.executable)]
    pythons += _pythons_of(os.getenv("VIRTUAL_ENV"), os.getenv("CONDA_PREFIX"), ".venv", "venv")
    if is_bundled() and (on_path := shutil.which("python3")):
        pythons.append(Path(on_path).absolute())
    with contextlib.suppress(OSError, RuntimeError, UnicodeDecodeError):
        listed = (Path.home() / ".conda" / "environments.txt").read_text("utf-8")
        pythons += _pythons_of(*listed.splitlines())
    found: dict[Path, str] = {}
    for python in pythons:
        if os.access(python, os.X_OK):
            found.setdefault(python.parent, str(python))
    return list(found.values())
