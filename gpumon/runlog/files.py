"""Writing one of a run's files, so that it is private, and a reader never sees half of it."""

import os
from pathlib import Path


def write_whole(path: Path, content: bytes, sync: bool = False) -> None:
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)
