"""A program in a real pty, and what its screen shows."""

import codecs
import contextlib
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time

from rich.cells import cell_len

_TOKEN = re.compile(r"\x1b\[([0-?]*)[ -/]*([@-~])|(\x1b(?:\[[ -?]*)?$)|(.)", re.DOTALL)
_OWN_TERMINAL = "import os, sys; os.setsid(); os.open(os.ttyname(0), os.O_RDWR); "
_EXEC = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    """It knows only how to place the cursor, which is all that Textual asks of it."""

    def __init__(self, command, columns=80, rows=24, is_controlling=True, **variables):
        self._master, self._slave = pty.openpty()
        self.resize(columns, rows)
        self.modes_before = self.modes
        self.received, self._rest, self._x, self._y = b"", "", 0, 0
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        inherited = {k: v for k, v in os.environ.items() if k != "NO_COLOR"}
        self.process = subprocess.Popen(
            [sys.executable, "-Sc", _OWN_TERMINAL * is_controlling + _EXEC, *map(str, command)],
            env=inherited | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"} | variables,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.hang_up()

    @property
    def modes(self):
        return termios.tcgetattr(self._slave)

    @property
    def text(self):
        return "\n".join("".join(row).rstrip() for row in self._cells)

    @property
    def words(self):
        return " ".join(self.text.split())

    def resize(self, columns, rows):
        self._cells = [[" "] * columns for _ in range(rows)]
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys if isinstance(keys, bytes) else keys.encode())

    def hang_up(self):
        for end in (self._master, self._slave):
            if end >= 0:
                os.close(end)
        self._master = self._slave = -1

    def read(self, timeout_s=0.05):
        """Whether anything came."""
        if self._master < 0 or not select.select([self._master], [], [], timeout_s)[0]:
            return False
        self.received += (data := os.read(self._master, 1 << 16))
        text, self._rest = self._rest + self._decode(data), ""
        for numbers, final, self._rest, character in _TOKEN.findall(text):
            if final == "H":
                self._y, self._x = (int(n or 1) - 1 for n in (numbers or ";").split(";"))
            elif character in ("\r", "\n"):
                self._x, self._y = 0, self._y + (character == "\n")
            elif character:
                with contextlib.suppress(IndexError):  # drawn for the size before
                    self._cells[self._y][self._x] = character
                self._x += cell_len(character)
        return True

    def until(self, condition):
        """``condition`` is a function, or words that must be on the screen."""
        deadline_s = time.monotonic() + 90
        while not (condition() if callable(condition) else condition in self.words):
            assert time.monotonic() < deadline_s, f"{condition} is not in:\n{self.text}"
            self.read()

    def wait(self):
        self.until(lambda: self.process.poll() is not None)
        while self.read(0):
            pass
        return self.process.returncode
