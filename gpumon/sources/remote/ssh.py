"""Starting the system's ssh, and telling why it failed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal

from gpumon.errors import GpumonError
from gpumon.sources.remote.hosts import DEFAULT_COMMAND, destination, hosts_file
from gpumon.units import printable

Prompts = Literal["terminal", "window", "none"]
"""Where ssh asks for a password, or whether to trust a host's key."""

CANCELLED = "cancelled"
"""An askpass with no answer leaves this file and waits to be ended with its ssh. If it returned,
ssh would send an empty password, and a few of those can get an address banned."""

_OPTIONS = (
    "RemoteCommand=none",
    "ClearAllForwardings=yes",  # a port that the user forwards is likely to be taken
    "PermitLocalCommand=no",
    "LogLevel=INFO",  # under QUIET, a refused login looks like an outage
    "ControlMaster=no",  # a master is used, but ending this ssh must not end the user's others
)
_UNATTENDED = ("BatchMode=yes", "ConnectTimeout=10")
# pipx and `pip install --user` put it in a folder that only a login shell looks in.
_DEFAULT = "sh -c 'PATH=$PATH:$HOME/.local/bin; exec gpumon serve'"
# Ctrl-C reaches all that share the terminal, and the link must outlive it to carry a Stop.
_DEAF = ("/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh")
_SSH_FAILED, _NOT_EXECUTABLE, _NOT_FOUND = 255, 126, 127
_DENIED = re.compile(r"Permission denied \(|Too many authentication failures")
_MISSING = re.compile(r"No module named '?gpumon|gpumon:? (command )?not found", re.IGNORECASE)
_AFTERTHOUGHT = re.compile(r"See: |Connection closed by UNKNOWN|kex_exchange_identification")


class LoginRefused(GpumonError):
    """Trying again will not help until someone does something."""


class GpumonMissing(LoginRefused):
    """``remedy`` says where to name the command that runs gpumon on the host."""

    def __init__(self, where: str, remedy: str) -> None:
        super().__init__(f"gpumon was not found on {where}.\nInstall it there, or {remedy}")
        self.where = where


def start_ssh(host: str, command: str, prompts: Prompts, scratch: Path) -> subprocess.Popen[bytes]:
    """Its command line holds only the host and the user's own ``command``."""
    target = destination(host)
    if (ssh := shutil.which("ssh")) is None:
        raise LoginRefused(f"Reaching {host} needs ssh, which is not on the PATH. Install OpenSSH.")
    options = _OPTIONS + (_UNATTENDED if prompts == "none" else ())
    arguments = [ssh, "-T", "-x", "-C", *(word for each in options for word in ("-o", each))]
    arguments += ["--", target, _DEFAULT if command == DEFAULT_COMMAND else f"{command} serve"]
    environment = dict(os.environ)
    try:
        if prompts != "terminal":  # BatchMode does not reach a jump host's ssh, but these do
            environment["SSH_ASKPASS_REQUIRE"] = "force"
            environment.setdefault("DISPLAY", ":0")  # before 8.4, ssh asks only if there is one
            if prompts == "none" or not shutil.which(environment.get("SSH_ASKPASS") or "/"):
                environment["SSH_ASKPASS"] = str(_write_askpass(scratch, prompts))
        elif sys.platform != "win32":
            arguments = [*_DEAF, *arguments]
        return subprocess.Popen(
            arguments,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env=environment,
            start_new_session=prompts != "terminal",
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0) * (prompts != "terminal"),
        )
    except (OSError, ValueError) as error:
        raise LoginRefused(f"Cannot start ssh: {error}.") from None


def _write_askpass(folder: Path, prompts: Prompts) -> Path:
    """ssh runs a program with no arguments of ours, so a script supplies them."""
    words = [sys.executable, "-m", "gpumon.gui.login_prompt", str(folder / CANCELLED)]
    if prompts == "none":
        words[2] = "gpumon.sources.remote.no_answer"
    if sys.platform == "win32":  # cmd would run what a server puts in its prompt
        path, text = folder / "askpass.cmd", f"@{subprocess.list2cmdline(words)}\n"
    else:
        path, text = folder / "askpass", f'#!/bin/sh\ncd /\nexec {shlex.join(words)} "$1"\n'
    path.write_text(text)
    path.chmod(0o700)
    if not os.access(path, os.X_OK):
        raise LoginRefused(f"ssh cannot run a program in {folder.parent}. Set TMPDIR elsewhere.")
    return path


def last_words(said: str) -> str:
    lines = [line.strip() for line in printable(said).splitlines()]
    lines = [line for line in lines if line]
    telling = [line for line in lines if not _AFTERTHOUGHT.match(line)] or lines
    return telling[-1].removeprefix("ssh: ").rstrip(".")[:300] if telling else ""


def why_it_failed(host: str, command: str, exit_code: int | None, said: str) -> GpumonError:
    """For an ssh that ended before gpumon greeted it. ``said`` is the end of its stderr."""
    last, check = last_words(said), f"Check with: ssh {destination(host)}"
    if exit_code == _SSH_FAILED:
        if "IDENTIFICATION HAS CHANGED" in said:
            return LoginRefused(f"The host key of {host} has changed, so ssh refuses it. {check}")
        if "Host key verification failed" in said:
            return LoginRefused(
                f"The host key of {host} is not known, and was not accepted. {check}"
            )
        if denial := next(filter(_DENIED.search, said.splitlines()), None):
            return LoginRefused(f"The login to {host} failed: {last_words(denial)}. {check}")
        return GpumonError(f"Cannot reach {host}: {last or 'ssh gave no reason'}.")
    if "No such command 'serve'" in said:
        return LoginRefused(f"The gpumon on {host} is too old to be reached over ssh. Update it.")
    if exit_code in (_NOT_FOUND, _NOT_EXECUTABLE) or _MISSING.search(said):
        detail = f" ({last})" if last and command != DEFAULT_COMMAND else ""
        remedy = f"say what runs it in {hosts_file()}, with a line like: {host} ~/venv/bin/gpumon"
        return GpumonMissing(host + detail, remedy)
    return GpumonError(
        f"`{command} serve` ended on {host} without answering: {last or f'exit code {exit_code}'}."
    )
