"""Saying why a window cannot open, in place of Qt's abort. This module does not import Qt."""

import builtins
import ctypes
import os
import shutil
import sys

from gpumon.errors import GpumonError

_NO_DISPLAY = "There is no display. Over ssh, connect with `ssh -X`."
_WITHOUT_WINDOW = "`gpumon tune` runs a sweep in the terminal, and `gpumon watch` shows it there."

# A library that Qt's wheel does not bring, and its package on Debian and on Fedora.
_ALWAYS = {
    "libEGL.so.1": ("libegl1", "libglvnd-egl"),
    "libGL.so.1": ("libgl1", "libglvnd-glx"),
    "libdbus-1.so.3": ("libdbus-1-3", "dbus-libs"),
    "libfontconfig.so.1": ("libfontconfig1", "fontconfig"),
    "libfreetype.so.6": ("libfreetype6", "freetype"),
    "libglib-2.0.so.0": ("libglib2.0-0", "glib2"),
    "libX11.so.6": ("libx11-6", "libX11"),
    "libxkbcommon.so.0": ("libxkbcommon0", "libxkbcommon"),
    "libzstd.so.1": ("libzstd1", "libzstd"),
}
_X11 = {
    "libX11-xcb.so.1": ("libx11-xcb1", "libX11-xcb"),
    "libxcb-cursor.so.0": ("libxcb-cursor0", "xcb-util-cursor"),
    "libxcb-icccm.so.4": ("libxcb-icccm4", "xcb-util-wm"),
    "libxcb-image.so.0": ("libxcb-image0", "xcb-util-image"),
    "libxcb-keysyms.so.1": ("libxcb-keysyms1", "xcb-util-keysyms"),
    "libxcb-randr.so.0": ("libxcb-randr0", "libxcb"),
    "libxcb-render.so.0": ("libxcb-render0", "libxcb"),
    "libxcb-render-util.so.0": ("libxcb-render-util0", "xcb-util-renderutil"),
    "libxcb-shape.so.0": ("libxcb-shape0", "libxcb"),
    "libxcb-shm.so.0": ("libxcb-shm0", "libxcb"),
    "libxcb-sync.so.1": ("libxcb-sync1", "libxcb"),
    "libxcb-util.so.1": ("libxcb-util1", "xcb-util"),
    "libxcb-xfixes.so.0": ("libxcb-xfixes0", "libxcb"),
    "libxcb-xkb.so.1": ("libxcb-xkb1", "libxcb"),
    "libxkbcommon-x11.so.0": ("libxkbcommon-x11-0", "libxkbcommon-x11"),
}
_WAYLAND = {
    "libwayland-client.so.0": ("libwayland-client0", "libwayland-client"),
    "libwayland-cursor.so.0": ("libwayland-cursor0", "libwayland-cursor"),
}


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def explain_failure(qt_said: str) -> str:
    """Why Qt could not be imported, or could not open a display."""
    needed = {
        **_ALWAYS,
        **(_X11 if os.environ.get("DISPLAY") else {}),
        **(_WAYLAND if os.environ.get("WAYLAND_DISPLAY") else {}),
    }
    missing = [name for name in needed if sys.platform == "linux" and not _loads(name)]
    if missing:
        fedora = shutil.which("dnf") is not None
        packages = " ".join(dict.fromkeys(needed[name][fedora] for name in missing))
        remedy = f"sudo {'dnf' if fedora else 'apt'} install {packages}"
        if not fedora and not shutil.which("apt"):
            remedy = f"install the packages that hold {', '.join(missing)}"
        return f"The window needs system libraries that are missing: {remedy}\n{_WITHOUT_WINDOW}"
    platform = os.environ.get("QT_QPA_PLATFORM")
    display = os.environ.get("WAYLAND_DISPLAY") or os.environ.get("DISPLAY")
    if qt_said:
        problem = f"Qt cannot be loaded: {qt_said}."
    elif platform and platform not in ("xcb", "wayland"):
        problem = f"Qt cannot use QT_QPA_PLATFORM={platform}. Unset it."
    elif display:
        problem = f"The display {display} cannot be opened."
    else:
        problem = _NO_DISPLAY
    return f"{problem}\n{_WITHOUT_WINDOW}"


def require_display() -> None:
    variables = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    if sys.platform == "linux" and not any(map(os.environ.get, variables)):
        raise GpumonError(f"{_NO_DISPLAY}\n{_WITHOUT_WINDOW}")
    try:
        import PySide6.QtWidgets  # noqa: F401
    except ImportError as error:
        raise GpumonError(explain_failure(str(error))) from None
    # PySide6 (6.12 at least) reads the source of each module that is imported after it, looking for
    # `from __feature__`, which nothing here uses. That is a tenth of the window's start.
    builtins.__import__ = getattr(builtins, "__orig_import__", builtins.__import__)
