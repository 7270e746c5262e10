"""gpumon's command line, on a Python that lacks for gpumon what Windows or macOS lacks.

Other libraries see Linux as it is, since on those systems they would take other paths.
Each argument is a command line. A window closes once it shows a run, and prints its title.
"""

import builtins
import os
import re
import shlex
import sys
import traceback
import types
import warnings
from pathlib import Path

MODULES = [
    "fcntl",
    "grp",
    "posix",
    "pty",
    "pwd",
    "readline",
    "resource",
    "syslog",
    "termios",
    "tty",
]
ATTRIBUTES = {
    "os": r"fork|killpg|[gs]et(e?[ug]id|pgid|pgrp|sid|priority|loadavg)|nice|uname"
    r"|wait(id|3|4)|W[A-Z]+|sched_.*|pidfd_open|memfd_create|eventfd|openpty|pipe2"
    r"|fchmod|fdatasync|p(read|write)v?|posix_f.*|[gs]et_blocking|environb|register_at_fork"
    r"|sysconf.*|f?statvfs|mkfifo|f?chown|sendfile"
    r"|O_(CLOEXEC|DIRECTORY|NOCTTY|NOFOLLOW|NONBLOCK|PATH|SYNC|TMPFILE)",
    "signal": r"SIG(?!ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN).*|alarm|p.*|.etitimer",
    "socket": r"AF_UNIX|SO_PEERCRED|SCM_.*|MSG_DONTWAIT|MSG_NOSIGNAL",
    "select": r"e?poll|E?POLL.*|PIPE_BUF",
    "time": r"clock_get.*|CLOCK_.*|tzset",
}


class Lacking(types.ModuleType):
    def __getattr__(self, name):
        if (self.__name__, name) == ("sys", "platform"):
            return "win32"
        if re.fullmatch(ATTRIBUTES.get(self.__name__, ""), name):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(sys.modules[self.__name__], name)


def import_for_gpumon(name, scope=None, *rest, real=builtins.__import__, **options):
    if (scope or {}).get("__name__", "").startswith("gpumon"):
        if name in MODULES:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if name in (*ATTRIBUTES, "sys"):
            real(name)
            return Lacking(name)
    return real(name, scope, *rest, **options)


def refuse_linux_files(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and not isinstance(arguments[0], int | None):
        path = os.fsdecode(arguments[0])
        if re.match("/(proc|sys)(/|$)", path):
            raise FileNotFoundError(2, "No such file or directory", path)
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("gpumon")
        if event == "open" and is_ours and Path(path).is_dir():
            raise PermissionError(13, "Permission denied", path)


def close_when_shown(application):
    from PySide6.QtCore import QTimer

    def look():
        for window in application.topLevelWidgets():
            if window.isVisible() and getattr(window, "view", None) and window.view.model.ended:
                window.grab()
                print(window.windowTitle())
                application.exit(0)

    timer = QTimer(application, interval=300)
    timer.timeout.connect(look)
    timer.start()
    return application


if __name__ == "__main__":
    builtins.__import__ = import_for_gpumon
    sys.addaudithook(refuse_linux_files)
    # Windows' default is not UTF-8. The heartbeat reads only /proc in that way.
    warnings.filterwarnings("ignore", category=EncodingWarning)
    warnings.filterwarnings("error", category=EncodingWarning, module="gpumon(?!.*heartbeat)")
    from gpumon import cli

    for line in sys.argv[1:]:
        sys.argv[1:] = shlex.split(line)
        if sys.argv[1] == "open":
            from gpumon.gui import app

            app.create_application = lambda real=app.create_application: close_when_shown(real())
        try:
            cli.main()
        except SystemExit as end:
            print(f"{line}: exit {end.code}")
        except Exception:
            traceback.print_exc()
