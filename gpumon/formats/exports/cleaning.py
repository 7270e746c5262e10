"""A run as it may be passed on. An older release may have stored secrets that this one knows."""

import copy
import dataclasses
import os
import shlex
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from gpumon import redact
from gpumon.protocol.events import Began, Event, Output, StateChanged, decode_event, encode
from gpumon.protocol.records import LIVE_STATES, Request
from gpumon.runlog.hooks import without_hooks
from gpumon.runlog.privacy import in_values, without_secrets
from gpumon.runlog.source import Origin
from gpumon.state.run import RunState

_TEXT_COLUMNS, _JSON_COLUMNS = ("error", "stack", "stderr"), ("shape", "config", "launches")
_HAS_TEXT = r'"[^"]{6,}"[,\]}]'
"""Of JSON: a string that is no key, and is long enough to be a secret."""
_MAX_ROWS = 20_000_000
_Part = TypeVar("_Part")


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:  # it was shortened within quotes
        return command.split()


class Cleaner:
    """It knows the secrets in the run's commands, and in the variables of whoever exports it."""

    def __init__(self, request: Request, origin: Origin, with_output: bool = False) -> None:
        self.secrets, self._with_output = redact.Secrets((), os.environ), with_output
        for command in (request.job and request.job.command, origin.provenance.get("command")):
            self.secrets.learn_arguments(_words(command or ""))
        self.time_s, self.is_live = 0.0, True
        """As of the last line that it was given."""
        self._streams: dict[str, redact.Stream] = {}

    def clean(self, part: _Part) -> _Part:
        return without_secrets(part, self.secrets.hide)

    def request(self, request: Request) -> Request:
        return self.clean(without_hooks(request))

    def state(self, state: RunState) -> RunState:
        state, outputs = copy.copy(state), []
        if self._with_output:  # these are the latest pieces again, so they need streams anew
            streams = {each.source: self.secrets.stream() for _, each in state.log.outputs}
            for who, each in state.log.outputs:
                outputs.append((who, replace(each, text=streams[each.source].feed(each.text))))
            for index, (who, each) in reversed(list(enumerate(outputs))):
                outputs[index] = who, replace(each, text=each.text + streams[each.source].close())
        count = state.log.output_count if self._with_output else 0
        state.log = dataclasses.replace(state.log, outputs=outputs, output_count=count)
        state.request = self.request(state.request)
        return self.clean(state)

    def line(self, line: bytes) -> bytes:
        """One that is left out becomes empty, so that the others keep their numbers."""
        event = decode_event(line)
        if event is None:
            return b"damaged" if line.strip() else b""
        self.time_s = max(self.time_s, event.time_s)
        if isinstance(event, StateChanged | Began):
            self.is_live = isinstance(event, Began) or event.state in LIVE_STATES
        if not isinstance(event, Output):
            cleaned = self.clean(event)
            return line if cleaned is event else encode(cleaned).rstrip()
        if not self._with_output:
            return b""
        text = self._streams.setdefault(event.source, self.secrets.stream()).feed(event.text)
        return line if text == event.text else encode(replace(event, text=text)).rstrip()

    def held_output(self) -> list[Event]:
        """What ``line`` has held back, in case it was the start of a secret."""
        rests = ((source, stream.close()) for source, stream in self._streams.items())
        return [Output(self.time_s, source, text) for source, text in rests if text]

    def trials(self, table: Any) -> Any:
        """An Arrow table. It is the same object if it has no secret."""
        import pyarrow as pa
        import pyarrow.compute as pc

        for name in {*_TEXT_COLUMNS, *_JSON_COLUMNS}.intersection(table.schema.names):
            column, is_json = table[name], name in _JSON_COLUMNS
            found = (
                column.filter(pc.match_substring_regex(column, _HAS_TEXT)) if is_json else column
            )
            texts = found.drop_null().unique().to_pylist()
            if not self.secrets.find("\n".join([*texts, ""])):  # far quicker than one by one
                continue
            hide = self._in_json if is_json else self.secrets.hide
            changed = {text: hidden for text in texts if (hidden := hide(text)) != text}
            if changed:
                cleaned = pa.array([changed.get(t, t) for t in column.to_pylist()], column.type)
                table = table.set_column(table.schema.get_field_index(name), name, cleaned)
        return table

    def sealed(self, name: str, content: bytes) -> bytes | None:
        """The Parquet file of one of a segment's tables, or None if it cannot be read."""
        import pyarrow as pa

        from gpumon.runlog.past.arrow_tables import read_parquet, to_parquet

        if name == "samples":  # they are only numbers
            return content
        try:
            table = read_parquet(pa.BufferReader(content), _MAX_ROWS)
            cleaned = self.trials(table) if name == "trials" else self._events(table)
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
            return None
        return content if cleaned is table else to_parquet(cleaned, {"line", "trial"}, {"json"}, 6)

    def _events(self, table: Any) -> Any:
        import pyarrow as pa

        lines = table["json"].to_pylist()
        cleaned = [line and self.line(line) for line in lines]
        if cleaned == lines:
            return table
        index = table.schema.get_field_index("json")
        table = table.set_column(index, "json", pa.array(cleaned, pa.binary()))
        return table.filter(pa.array([line != b"" for line in cleaned]))

    def _in_json(self, text: str) -> str:
        try:
            value = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return self.secrets.hide(text)
        hidden = in_values(value, self.secrets.hide)
        return text if hidden is value else msgspec.json.encode(hidden).decode()
