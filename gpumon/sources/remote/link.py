"""One ssh process, with ``gpumon serve`` at its far end, that many threads ask at once."""

import contextlib
import itertools
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from pathlib import Path

import msgspec

from gpumon.errors import GpumonError, InputError
from gpumon.lines import LineSplitter
from gpumon.protocol.events import decode, encode
from gpumon.runlog.damage import Damage
from gpumon.sources.remote import ssh, wire
from gpumon.units import printable

TICK_S = 1.0
_QUIET_TICKS, _DEAD_TICKS = 6, 20
_MAX_BANNER_BYTES = 1 << 20
_KEPT_STDERR_BYTES = 8 << 10
_MAX_ERROR = 2000
_SLOW_LOGIN_S = 4.0
_GREETING = b'{"type":"serving"'
_greetings = msgspec.json.Decoder(wire.Serving)
_frames: msgspec.json.Decoder[wire.FromServer] = msgspec.json.Decoder(wire.FromServer)


class Dropped(GpumonError):
    """The link broke. What was asked may or may not have been done."""


class Call:
    """The answer to one question, as it arrives."""

    def __init__(self, link: "Link", number: int, damage: Damage | None) -> None:
        self.link, self.number, self._damage = link, number, damage
        self._inbox = queue.SimpleQueue[tuple[bytes, bool] | wire.End | None]()
        self._partial = bytearray()

    def next(self, timeout_s: float | None = None) -> bytes | None:
        """The next item, or None after the last. Raises TimeoutError if none comes in time."""
        try:
            item = self._inbox.get(timeout=timeout_s)
        except queue.Empty:
            raise TimeoutError from None
        if item is None:
            raise Dropped(self.link.problem)
        if isinstance(item, wire.End):
            if item.error is None:
                return None
            text = printable(item.error[:_MAX_ERROR])
            text += f" {self.link.host}:" if text.endswith("See: gpumon list") else ""
            raise (InputError if item.bad_input else GpumonError)(f"{self.link.host}: {text}")
        self.link.say(wire.More(self.number))
        return self._inflated(item[0]) if item[1] else item[0]

    def close(self) -> None:
        self.link.cancel(self.number)

    def take(self, frame: wire.Item | wire.Chunk | wire.Damaged | wire.End | None) -> bool:
        """False if the server has sent more than it may."""
        match frame:
            case wire.Item():
                self._inbox.put((bytes(frame.value), False))
            case wire.Chunk():
                self._partial += frame.data
                if len(self._partial) > wire.MAX_ITEM_BYTES:
                    return False
                if frame.last:
                    self._inbox.put((bytes(self._partial), frame.deflated))
                    self._partial.clear()
            case wire.Damaged():
                if self._damage is not None:
                    self._damage.add(frame.damage)
            case _:
                self._inbox.put(frame)
        return self._inbox.qsize() <= wire.WINDOW + 1

    def _inflated(self, packed: bytes) -> bytes:
        inflater = zlib.decompressobj()
        with contextlib.suppress(zlib.error):
            content = inflater.decompress(packed, wire.MAX_ITEM_BYTES)
            if inflater.eof:
                return content
        raise GpumonError(f"{self.link.host} sent an answer that is damaged, or too large.")


class Link:
    def __init__(self, host: str, command: str, prompts: ssh.Prompts) -> None:
        self.host, self._command, self._prompts = host, command, prompts
        self.greeting: wire.Serving | None = None
        self.problem: str | None = None
        """Why it ended, once it has."""
        self._failure: GpumonError | None = None
        self._settled, self._ended = threading.Event(), threading.Event()
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count(1)
        self._outbox = queue.SimpleQueue[bytes | None]()
        self._reaping = threading.RLock()
        self._said, self._said_bytes, self._silent_ticks = b"", 0, 0
        self._scratch = tempfile.TemporaryDirectory(prefix="gpumon-ssh-")
        try:
            self._ssh = ssh.start_ssh(host, command, prompts, Path(self._scratch.name))
        except GpumonError:
            self._scratch.cleanup()
            raise
        self._stderr = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr.start()
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    @property
    def is_up(self) -> bool:
        return self.greeting is not None and self.problem is None

    @property
    def is_quiet(self) -> bool:
        """Several heartbeats are overdue."""
        return self._silent_ticks >= _QUIET_TICKS

    def wait_until_up(self, patience_s: float) -> None:
        began_s, shown_bytes = time.monotonic(), 0
        try:
            while not self._settled.wait(0.25):
                waited_s = time.monotonic() - began_s
                if Path(self._scratch.name, ssh.CANCELLED).exists():
                    how = "needs a password" if self._prompts == "none" else "was cancelled"
                    self._end(ssh.LoginRefused(f"The login to {self.host} {how}."))
                elif waited_s > patience_s:
                    last = ssh.last_words(self._said.decode(errors="replace"))
                    self._end(
                        GpumonError(
                            f"gpumon on {self.host} did not answer in {patience_s:.0f} s"
                            + (f": {last}." if last else ".")
                        )
                    )
                elif waited_s > _SLOW_LOGIN_S and self._prompts == "terminal":
                    shown_bytes = self._show_said(shown_bytes)
        except BaseException:
            self.close()
            raise
        finally:
            self._scratch.cleanup()
        if self.greeting is None:
            raise self._failure or Dropped(self.problem)
        threading.Thread(target=self._watch, daemon=True).start()

    def ask(self, question: wire.Question, damage: Damage | None = None) -> Call:
        """The caller closes the call. What the far side skips is added to ``damage``."""
        try:
            text = msgspec.json.encode(question)
        except UnicodeEncodeError:
            raise InputError(f"Only names in UTF-8 can be sent to {self.host}.") from None
        if len(text) > wire.MAX_FRAME_BYTES // 2:
            raise InputError(f"That is too long to send to {self.host}.")
        call = Call(self, next(self._numbers), damage)
        self._calls[call.number] = call
        if self.problem is not None:  # checked second, so that it cannot end unnoticed in between
            call.take(None)
        self.say(wire.Ask(call.number, msgspec.Raw(text)))
        return call

    def say(self, message: wire.FromViewer) -> None:
        """Never waits."""
        self._outbox.put(encode(message))

    def cancel(self, number: int) -> None:
        if self._calls.pop(number, None):
            self.say(wire.Cancel(number))

    def close(self) -> None:
        self._end(Dropped(f"The link to {self.host} was closed."))

    def _end(self, failure: GpumonError) -> None:
        with self._reaping:
            if self.problem is not None:
                return
            self._failure, self.problem = failure, str(failure)
            if self._ssh.poll() is None:  # not reaped, so its number is still its own
                if self._prompts == "terminal" or sys.platform == "win32":
                    self._ssh.terminate()
                else:  # with the dialog that may be asking for a password
                    with contextlib.suppress(OSError):
                        os.killpg(self._ssh.pid, signal.SIGTERM)
                if self._exit_code(1.0) is None:
                    self._ssh.kill()
                    self._exit_code(1.0)
        self._outbox.put(None)
        self._settled.set()
        self._ended.set()
        for call in list(self._calls.values()):
            call.take(None)

    def _exit_code(self, patience_s: float) -> int | None:
        with self._reaping, contextlib.suppress(subprocess.TimeoutExpired):
            return self._ssh.wait(patience_s)
        return None

    def _show_said(self, shown_bytes: int) -> int:
        """What a slow login waits for may be there: a link to visit, or a place in a queue."""
        said, count = self._said, self._said_bytes
        if count > shown_bytes and sys.stderr and sys.stderr.isatty():
            text = printable(said[shown_bytes - count :].decode(errors="replace"))
            print(text, end="", file=sys.stderr, flush=True)
        return count

    def _watch(self) -> None:
        """Ticks are counted, not seconds: time spent suspended is not the link's silence."""
        while not self._ended.wait(TICK_S):
            self._silent_ticks += 1
            if self._silent_ticks >= _DEAD_TICKS:
                self._end(Dropped(f"The link to {self.host} went silent."))

    def _write(self) -> None:
        assert self._ssh.stdin
        with contextlib.suppress(OSError), self._ssh.stdin as stream:
            while line := self._outbox.get():
                while line:
                    line = line[stream.write(line) :]

    def _read_stderr(self) -> None:
        assert self._ssh.stderr
        with self._ssh.stderr as stream:
            while data := stream.read(1 << 16):
                self._said = (self._said + data)[-_KEPT_STDERR_BYTES:]
                self._said_bytes += len(data)

    def _read(self) -> None:
        assert self._ssh.stdout
        with self._ssh.stdout as stream:
            lines, banner_bytes, serial = LineSplitter(wire.MAX_FRAME_BYTES), 0, 0
            try:
                while data := stream.read(1 << 16):
                    self._silent_ticks = 0
                    for line in lines.feed(data):
                        if self.greeting is None:
                            self._greet(line)
                        elif frame := decode(_frames, line):
                            self._deliver(frame, serial := serial + 1)
                    banner_bytes += len(data)
                    if self.greeting is None and banner_bytes > _MAX_BANNER_BYTES:
                        raise ssh.LoginRefused(f"`{self._command}` on {self.host} is not gpumon.")
            except GpumonError as error:
                self._end(error)
                return
        if self.greeting is None:
            exit_code = self._exit_code(2.0)
            self._stderr.join(1.0)
            said = self._said.decode(errors="replace")
            self._end(ssh.why_it_failed(self.host, self._command, exit_code, said))
        self._end(Dropped(f"The link to {self.host} dropped."))

    def _greet(self, line: bytes) -> None:
        greeting = decode(_greetings, line) if line.startswith(_GREETING) else None
        if greeting is None:
            return
        if greeting.versions not in wire.UNDERSTOOD:
            is_newer = greeting.versions > wire.VERSIONS
            raise ssh.LoginRefused(
                f"gpumon {printable(greeting.release.partition(' ')[0][:40])} on {self.host} "
                f"is too {'new' if is_newer else 'old'} for this one to talk to. "
                f"Upgrade gpumon on {'this machine' if is_newer else self.host}."
            )
        self.greeting = greeting
        self._settled.set()

    def _deliver(self, frame: wire.FromServer, serial: int) -> None:
        if frame.serial != serial:
            raise Dropped(f"Something else on {self.host} wrote into the link.")
        if isinstance(frame, wire.Beat) or (call := self._calls.get(frame.call)) is None:
            return
        if isinstance(frame, wire.End):
            self._calls.pop(frame.call, None)
        if not call.take(frame):
            raise Dropped(f"{self.host} sent more than a gpumon would.")
