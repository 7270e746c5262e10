"""Copies of installed libraries with one file changed, as a later release might change it."""

import importlib.util
import re
from pathlib import Path


def doctor(folder, file, *changes):
    """``file`` is as in ``triton/runtime/jit.py``, and a change is a pattern and its replacement.

    The rest of the library is linked to. Returns ``folder``, for PYTHONPATH.
    """
    library, *parts = file.split("/")
    source, copy = Path(importlib.util.find_spec(library).origin).parent, folder / library
    folder.mkdir(exist_ok=True)
    for record in source.parent.glob(f"{library}-*.dist-info"):
        (folder / record.name).symlink_to(record)
    for part in parts:
        copy.mkdir()
        for each in source.iterdir():
            if each.name not in (part, "__pycache__"):
                (copy / each.name).symlink_to(each)
        source, copy = source / part, copy / part
    text = source.read_text()
    for pattern, replacement in changes:
        text, count = re.subn(pattern, replacement, text)
        assert count, f"{file} has no {pattern}"
    copy.write_text(text)
    return folder
