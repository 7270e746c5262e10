"""The launcher, icon, file type and AppStream data, in the user's own data folder."""

import contextlib
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import platformdirs

from gpumon.errors import GpumonError, explaining
from gpumon.launch.environments import is_bundled

_ENTRY = "packaging/gpumon.desktop"
_FOLDERS = {
    _ENTRY: "applications",
    "packaging/gpumon-mime.xml": "mime/packages",
    "packaging/local.gpumon.gpumon.metainfo.xml": "metainfo",
}
_INDEXES = {
    "mime": ("update-mime-database", "shared-mime-info"),
    "applications": ("update-desktop-database", "desktop-file-utils"),
}
_ICONS = "icons/hicolor"


def _places() -> dict[Path, Path]:
    """Where each file comes from, and where it goes."""
    if sys.platform != "linux":
        raise GpumonError("A desktop entry is only for Linux.")
    # resources/ and packaging/ are neighbours in a clone, and in the installed package.
    root = Path(str(import_module("gpumon.resources").__file__)).parent.parent
    data = platformdirs.user_data_path()
    return {
        root / "resources/icon.svg": data / _ICONS / "scalable/apps/gpumon.svg",
        **{root / name: data / folder / Path(name).name for name, folder in _FOLDERS.items()},
    }


def _own_command() -> list[str]:
    """What starts this very gpumon, in a session whose PATH has no virtual environment."""
    if is_bundled():
        return [sys.executable]
    for script in (Path(sys.argv[0]).absolute(), Path(sys.executable).with_name("gpumon")):
        if script.name == "gpumon" and script.is_file():
            return [str(script)]
    return [sys.executable, "-m", "gpumon"]


def _quoted(word: str) -> str:
    if not re.fullmatch(r"[\w/.+-]+", word):
        word = '"' + re.sub(r'["`$\\]', r"\\\g<0>", word) + '"'
    return word.replace("%", "%%")


def entry_for(template: str, command: list[str]) -> str:
    if not command[0].isprintable():
        raise GpumonError(f"A desktop entry cannot name {command[0]!a}. Install gpumon elsewhere.")
    # GLib looks for the program before it turns %% back into %.
    words = ["env", *command] if "%" in command[0] else command
    values = {"TryExec": command[0], "Exec": " ".join(map(_quoted, words))}
    return re.sub(
        "(?m)^(TryExec|Exec)=gpumon",
        lambda found: f"{found[1]}=" + values[found[1]].replace("\\", "\\\\"),
        template,
    )


def install() -> list[Path]:
    texts = {target: source.read_text("utf-8") for source, target in _places().items()}
    entry = next(path for path in texts if path.suffix == ".desktop")
    texts[entry] = entry_for(texts[entry], _own_command())
    for path, text in texts.items():
        with explaining(f"write {path}", GpumonError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # it may be a link into a clone
            path.write_text(text, "utf-8")
    return list(texts)


def remove() -> list[Path]:
    paths = [path for path in _places().values() if os.path.lexists(path)]
    for path in paths:
        with explaining(f"remove {path}", GpumonError):
            path.unlink()
    return paths


def refresh() -> list[str]:
    """Have the desktop's indexes follow the files. Returns what could not be done."""
    data, problems = platformdirs.user_data_path(), []
    with contextlib.suppress(OSError):
        os.utime(data / _ICONS)  # which makes an older icon cache there stale
    for folder, (program, package) in _INDEXES.items():
        try:
            subprocess.run([program, data / folder], capture_output=True, timeout=60, check=True)
        except FileNotFoundError:
            problems.append(f"For .gpumon files to open, install {package} and run this again.")
        except (OSError, subprocess.SubprocessError):
            problems.append(f"This failed: {program} {data / folder}")
    return problems
