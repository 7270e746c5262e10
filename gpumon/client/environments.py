"""Python environments that the user probably means, found without running any of them."""

import contextlib
import os
import sys
from pathlib import Path


def likely_pythons() -> list[str]:
    """gpumon's own first."""
    folders = [os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX"), ".venv", "venv"]
    with contextlib.suppress(OSError, RuntimeError, UnicodeDecodeError):
        folders += (Path.home() / ".conda" / "environments.txt").read_text().splitlines()
    found = {Path(sys.executable).parent: sys.executable}
    for folder in filter(None, folders):
        python = Path(folder, "bin", "python").absolute()
        if os.access(python, os.X_OK):
            found.setdefault(python.parent, str(python))
    return list(found.values())
