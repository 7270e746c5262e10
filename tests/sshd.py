"""A real sshd on loopback, with throw-away keys, behind a wire that can be cut or frozen."""

import atexit
import contextlib
import functools
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
from support import GPUMON, wait_for

from gpumon.sources.remote.host import Host

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/local/sbin")
SSH = shutil.which("ssh")
MISSING = None if SSHD and SSH else "needs OpenSSH: openssh-server and openssh-client"
PASSPHRASE = "open sesame"


class Wire:
    """Relays TCP, and counts what comes back from the server."""

    def __init__(self, target_port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self._target_port = self._listener.getsockname()[1], target_port
        self.received_bytes = self.connections = 0
        self.is_down = False
        self.cut_at_bytes = None
        self._sockets, self._frozen = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        while self._sockets:
            with contextlib.suppress(OSError, IndexError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def freeze(self):
        """Open connections carry nothing more, and say nothing of it."""
        self._frozen.update(self._sockets)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                if self.is_down:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._target_port))
                self.connections += 1
                self._sockets += (near, far)
                for ends in ((near, far, False), (far, near, True)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, is_counted):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.received_bytes += len(data) * is_counted
                if self.cut_at_bytes is not None and self.received_bytes > self.cut_at_bytes:
                    self.cut_at_bytes = None
                    self.cut()
                if source not in self._frozen:
                    sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


class Sshd:
    """Its hosts: box, and ones that are behind it, unknown, changed, locked or denied."""

    def __init__(self, folder):
        self.folder = folder = Path(folder)
        for name in ("host", "user", "other", "locked"):
            words = ["-q", "-t", "ed25519", "-N", PASSPHRASE * (name == "locked"), "-a", "1"]
            subprocess.run(["ssh-keygen", *words, "-f", folder / name], check=True)
        self._public = {key.stem: key.read_text() for key in folder.glob("*.pub")}
        (folder / "authorized").write_text(self._public["user"] + self._public["locked"])
        (folder / "banner").write_text("Authorised users only.\n")
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # as its service would
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.wire = Wire(self.port)
        self._start()
        self._write_client()

    def _start(self):
        folder, log = self.folder, self.folder / "sshd.log"
        settings = f"""
            ListenAddress 127.0.0.1:{self.port}
            HostKey {folder}/host
            AuthorizedKeysFile {folder}/authorized
            Banner {folder}/banner
            SetEnv HOME={folder} PATH=/usr/bin:/bin
            PermitOpen 127.0.0.1:{self.port}
            PidFile none
            StrictModes no
            UsePAM no
            PermitUserRC no
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            Match User nobody
                PasswordAuthentication yes
        """
        (folder / "sshd_config").write_text(settings)
        command = [SSHD, "-D", "-f", folder / "sshd_config", "-E", log]
        lenient = [*command, "-oPerSourcePenalties=no"]  # 9.8 and later shut out failed logins
        if not subprocess.run([*lenient, "-t"], capture_output=True).returncode:
            command = lenient
        log.write_text("")
        self._process = subprocess.Popen(command)
        wait_for(lambda: "listening" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()

    def _write_client(self):
        folder = self.folder
        self.forget_hosts()
        config = f"""
            Host inner
                ProxyJump box
                Port {self.port}
            Host behind-password
                ProxyJump nobody@box
            Host piped-behind-password
                ProxyCommand ssh -W 127.0.0.1:{self.port} nobody@box
            Host behind-locked
                ProxyJump locked-first
                Port {self.port}
            Host locked-first
                IdentityFile {folder}/locked
            Host quiet
                LogLevel QUIET
                IdentityFile {folder}/other
            Host unknown
                HostKeyAlias unknown
            Host changed
                HostKeyAlias changed
            Host locked
                IdentityFile {folder}/locked
            Host denied
                IdentityFile {folder}/other
            Host * !locked !denied !quiet
                IdentityFile {folder}/user
            Host *
                HostName 127.0.0.1
                Port {self.wire.port}
                HostKeyAlias box
                IdentitiesOnly yes
                IdentityAgent none
                UserKnownHostsFile {folder}/known_hosts
                GlobalKnownHostsFile /dev/null
                UpdateHostKeys no
                KexAlgorithms curve25519-sha256
        """
        (folder / "config").write_text(config)
        self.bin = folder / "bin"
        self.bin.mkdir()
        logged = f'printf "%s\\n" "$*" >> {folder}/commands'
        script(self.bin / "ssh", f'{logged}; exec {SSH} -F {folder}/config "$@"')

    def forget_hosts(self):
        keys = f"box {self._public['host']}changed {self._public['other']}"
        (self.folder / "known_hosts").write_text(keys)

    def close(self):
        self.wire.close()
        self._process.terminate()
        self._process.wait()


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return path


def write_hosts(far, before="", gpumon=GPUMON):
    """Have every host run this gpumon in the folder ``far``, which is also its home folder."""
    home = Path(os.environ["GPUMON_HOME"])
    for folder in (home, far):
        folder.mkdir(exist_ok=True)
    variables = shlex.join([f"HOME={far}", f"GPUMON_HOME={home}", "CUDA_VISIBLE_DEVICES="])
    command = f"{before}cd {shlex.quote(str(far))} && exec env {variables} {shlex.join(gpumon)}"
    (home / "hosts").write_text(f"* {command}\n")


@functools.cache
def shared():
    """One for all the tests of a process."""
    folder = tempfile.mkdtemp(prefix="sshd-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    server = Sshd(folder)
    atexit.register(server.close)
    return server


def reach(tmp_path, monkeypatch):
    """For a fixture: the shared server, as it was new, with ``far`` as the hosts' folder."""
    if MISSING:
        pytest.skip(MISSING)
    server = shared()
    server.far = tmp_path / "far"
    server.wire.is_down, server.wire.cut_at_bytes = False, None
    server.wire.received_bytes = server.wire.connections = 0
    server.forget_hosts()
    (server.folder / "commands").write_text("")
    write_hosts(server.far)
    monkeypatch.setenv("PATH", str(server.bin), prepend=os.pathsep)
    monkeypatch.setattr(Host, "prompts", "none")
    for name in ("SSH_ASKPASS", "SSH_ASKPASS_REQUIRE", "SSH_AUTH_SOCK"):
        monkeypatch.delenv(name, raising=False)
    return server
