"""A folder that is kept open, so that it can be found after it has been moved."""

import os
import weakref
from pathlib import Path


class Hold:
    """Linux only. The folder is let go of when nothing refers to this any more."""

    def __init__(self, folder: Path | str) -> None:
        self.descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.anchor = Path(f"/proc/self/fd/{self.descriptor}")
