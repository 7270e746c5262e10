"""``gpumon serve``: the far end of a link. It lives only as long as its stdin."""

import contextlib
import itertools
import os
import threading
import time
import traceback
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

import msgspec

from gpumon.errors import GpumonError, InputError
from gpumon.launch.serve.answers import Answers
from gpumon.lines import LineSplitter
from gpumon.protocol.events import decode, encode
from gpumon.runlog.damage import Damage
from gpumon.sources.remote import wire
from gpumon.version import VERSION

_INLINE_BYTES = 4 << 10
_MAX_CALLS = 256
_PARTING_S = 5.0
_messages: msgspec.json.Decoder[wire.FromViewer] = msgspec.json.Decoder(wire.FromViewer)
_questions: msgspec.json.Decoder[wire.Question] = msgspec.json.Decoder(wire.Question)


class _Call:
    def __init__(self, number: int, work: Callable[["_Call"], None]) -> None:
        self.number = number
        self.credit = threading.Semaphore(wire.WINDOW)
        self.is_cancelled = False
        self.told = Damage()
        self.thread = threading.Thread(target=work, args=[self], daemon=True)

    def cancel(self) -> None:
        self.is_cancelled = True
        self.credit.release()


class Server:
    def __init__(self, incoming: int, outgoing: BinaryIO) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._answers = Answers()
        self._calls: dict[int, _Call] = {}
        self._serials = itertools.count(1)
        self._writing = threading.Lock()
        self._ended = threading.Event()

    def run(self) -> None:
        greeting = wire.Serving(wire.VERSIONS, f"{VERSION} (upgrade an older viewer to it)")
        self._outgoing.write(b"\n" + encode(greeting))  # a shell's banner may not end its line
        self._outgoing.flush()
        threading.Thread(target=self._beat, daemon=True).start()
        lines = LineSplitter(wire.MAX_FRAME_BYTES)
        with contextlib.suppress(OSError):
            while data := os.read(self._incoming, 1 << 16):
                for line in lines.feed(data):
                    self._take(decode(_messages, line))
        self._ended.set()
        calls, deadline_s = list(self._calls.values()), time.monotonic() + _PARTING_S
        for call in calls:
            call.cancel()
        for call in calls:  # one may be half way through starting a run
            call.thread.join(max(0.0, deadline_s - time.monotonic()))
        self._answers.close()

    def _take(self, message: wire.FromViewer | None) -> None:
        match message:
            case wire.Ask():
                question = decode(_questions, bytes(message.question))
                if question is None:
                    self._send(wire.End, message.call, "This gpumon cannot do that. Update it.")
                elif len(self._calls) >= _MAX_CALLS or message.call in self._calls:
                    self._send(wire.End, message.call, "Too much is being asked at once.")
                else:
                    asked = _Call(message.call, lambda call: self._answer(call, question))
                    self._calls[message.call] = asked
                    asked.thread.start()
            case wire.More() if call := self._calls.get(message.call):
                call.credit.release()
            case wire.Cancel() if call := self._calls.get(message.call):
                call.cancel()
            case wire.Release():
                self._answers.release(message.key)

    def _answer(self, call: _Call, question: wire.Question) -> None:
        problem, is_bad_input = None, False
        try:
            for item in self._answers.to(question):
                if item is not None and not call.is_cancelled:
                    call.credit.acquire()
                if call.is_cancelled:
                    break
                self._tell_of_damage(call, question)
                if item is not None:
                    self._send_item(call, item)
            self._tell_of_damage(call, question)
        except GpumonError as error:
            problem, is_bad_input = str(error), isinstance(error, InputError)
        except Exception as error:
            traceback.print_exc()
            problem = f"Unexpected error: {error!r}"
        problem = problem and problem[:4000].encode(errors="replace").decode()
        del self._calls[call.number]
        self._send(wire.End, call.number, problem, is_bad_input)

    def _tell_of_damage(self, call: _Call, question: wire.Question) -> None:
        if (damage := self._answers.damage_of(question)) != call.told:
            call.told = damage
            self._send(wire.Damaged, call.number, damage)

    def _send_item(self, call: _Call, item: object) -> None:
        is_json = not isinstance(item, bytes)
        data = item if isinstance(item, bytes) else msgspec.json.encode(item)
        if len(data) > wire.MAX_ITEM_BYTES:
            raise GpumonError(f"The answer is over {wire.MAX_ITEM_BYTES >> 20} MiB.")
        if is_json and len(data) <= _INLINE_BYTES:
            self._send(wire.Item, call.number, msgspec.Raw(data))
            return
        data = zlib.compress(data, 3) if is_json else data
        for start in range(0, len(data), wire.PART_BYTES):
            end = start + wire.PART_BYTES
            if not call.is_cancelled:
                self._send(wire.Chunk, call.number, data[start:end], end >= len(data), is_json)

    def _send(self, kind: Callable[..., wire.Frame], *fields: Any) -> None:
        with self._writing, contextlib.suppress(OSError):  # the end of stdin follows
            self._outgoing.write(encode(kind(next(self._serials), *fields)))
            self._outgoing.flush()

    def _beat(self) -> None:
        while not self._ended.wait(wire.BEAT_S):
            self._send(wire.Beat)


def serve() -> None:
    """The link moves to private descriptors, so that nothing else can read it or print into it."""
    incoming, outgoing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    stream = os.fdopen(outgoing, "wb")
    Server(incoming, stream).run()
