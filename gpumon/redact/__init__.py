"""Commands and text as they may be stored and shown: without tokens and passwords."""

import functools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib import parse

from gpumon.redact import names, patterns
from gpumon.redact.patterns import Span
from gpumon.units import printable

HIDDEN = "***"
_MAX_CHARACTERS = 2000
_MAX_WORDS = 200
_MAX_KNOWN = 400
_MAX_KNOWN_CHARACTERS = 8192
_MAX_CACHED = 200
_MAX_HELD = 32768
_ANCHOR = 8
_SHORTEST_PIECE = 4
"""Of a known value, at the edge of a text that was cut."""
_LITERAL = r"#([^\n]*)|\"{3}(.*?)\"{3}|'{3}(.*?)'{3}|\"((?:\\.|[^\"\\\n])*)\"|'((?:\\.|[^'\\\n])*)'"


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(each for each in spans if each.is_secret and each.start < each.end):
        if merged and span.start < merged[-1].end:
            merged[-1] = Span(merged[-1].start, max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return merged


def _without(text: str, spans: Iterable[Span], start: int = 0, end: int | None = None) -> str:
    """``text[start:end]``, with a mark in place of each secret."""
    end = len(text) if end is None else end
    kept = []
    for span in _merged(spans):
        if span.start < end and span.end > start:
            kept.append(text[start : span.start])
            start = span.end
    return HIDDEN.join([*kept, text[start:end]])


def _in_arguments(words: Sequence[str]) -> Iterator[Span]:
    """The secrets in ``" ".join(words)``. An option's value is one word, whatever is in it."""
    yield from patterns.find(" ".join(words), is_command=True)
    start, option = 0, ""
    for word in words:
        name, _, value = word.partition("=")
        end = start + len(word)
        if is_named(option, word) and not word.startswith("--"):
            yield Span(start, end)
        elif re.fullmatch(r"[\w.+-]{1,100}", name) and is_named(name, value):
            yield Span(end - len(value), end)
        start, option = end + 1, word if re.fullmatch(r"-[\w.-]{1,100}", word) else ""


def _spellings(value: str) -> set[str]:
    """As it is printed bare, within a dict, as JSON, a URL or a shell's word, and line by line."""
    value = value.strip()
    whole = {value, repr(value)[1:-1], json.dumps(value)[1:-1]}
    raw = value.encode(errors="replace")
    whole |= {parse.quote(raw), parse.quote(raw, safe=""), parse.quote_plus(raw)}
    whole.add(parse.unquote(value))  # one that was learnt from a URL
    whole |= {value.replace("'", quote) for quote in ("\\'", "'\\''", "'\"'\"'")}
    lines = (line.strip() for line in value.splitlines())
    size = _MAX_KNOWN_CHARACTERS
    return {each[at : at + size] for each in whole for at in range(0, len(each), size)} | {
        line[:size] for line in lines if names.looks_random(line)
    }


def _places(text: str, piece: str) -> Iterator[int]:
    at = text.find(piece)
    while at >= 0:
        yield at
        at = text.find(piece, at + len(piece))


def _pieces(text: str, value: str) -> Iterator[Span]:
    """The value, and its start or its end alone, as is left of it where a text was shortened."""
    if value[:_ANCHOR] not in text and value[-_ANCHOR:] not in text:
        return
    yield from (Span(at, at + len(value)) for at in _places(text, value))
    if "://" in value or not names.looks_random(value):  # its pieces may be ordinary words
        return
    for step in (1, -1):
        seen, whole = text[::step], value[::step]
        for at in _places(seen, whole[:_ANCHOR]):
            piece = os.path.commonprefix([seen[at : at + len(whole)], whole])  # noqa: RUF071
            if len(piece) >= 2 * _ANCHOR or not re.fullmatch("[a-z_-]+", piece):
                start = at if step == 1 else len(text) - at - len(piece)
                yield Span(start, start + len(piece))


def _start_of_unfinished(text: str, value: str, earliest: int) -> int:
    """Where the text ends with the beginning of ``value``, or else its length."""
    at = max(len(text) - len(value), earliest - 1)
    while (at := text.find(value[0], at + 1)) >= 0:
        if value.startswith(text[at:]):
            return at
    return len(text)


def is_named(name: str, value: str) -> bool:
    """Whether the name of a variable or an option shows its value to be a secret."""
    return bool(value) and names.is_secret(names.odds_under("", name), value)


def _may_hold_password(value: str) -> bool:
    """An address, or JSON."""
    return "://" in value or '":' in value


def may_reveal(name: str, value: str) -> bool:
    """Whether ``Secrets`` could learn anything from this variable."""
    return is_named(name, value) or _may_hold_password(value)


def is_secret_item(keys: Sequence[str], value: str) -> bool:
    """Of nested dicts. Names count for less, since two shapes that were hidden would be one."""
    *_, parent, name = "", "", *map(str.lower, keys)
    if len(value) < names.SHORTEST or names.odds_under(f"{parent}.", name) is not names.Odds.SURE:
        return False
    return not name.endswith("token") or names.looks_random(value)


def shown(arguments: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
    """A command as one line. A shell has put the values of this process's variables in it."""
    return Secrets(arguments, os.environ if environment is None else environment).command(arguments)


class Secrets:
    """Hides what looks like a secret, and the values that it has been shown to be secrets."""

    def __init__(
        self, arguments: Sequence[str] = (), environment: Mapping[str, str] | None = None
    ) -> None:
        self._known: list[str] = []
        self._hide_word = functools.lru_cache(4096)(self._hide)  # each trial's config repeats them
        self.learn(arguments, environment or {})

    def learn(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        """All that a process's command line and environment reveal."""
        self.learn_arguments(arguments)
        self.learn_variables(environment)

    def learn_variables(self, environment: Mapping[str, str]) -> None:
        for name, value in environment.items():
            if is_named(name, value):
                self._learn(value)
            if _may_hold_password(value):
                self._learn_spans(value, patterns.find(value))

    def learn_arguments(self, arguments: Sequence[str]) -> None:
        if arguments:
            self._learn_spans(" ".join(arguments), _in_arguments(arguments))

    def hide(self, text: str) -> str:
        return self._hide_word(text) if len(text) < _MAX_CACHED else self._hide(text)

    def hide_in_excerpt(self, text: str) -> str:
        """For a text that may have been cut, at either end, in the middle of a known value."""
        return _without(text, [*self.find(text), *self._cut_off(text), *self._cut_into(text)])

    def hide_in_code(self, source: str) -> str:
        """Only strings and comments are changed, so that the code still compiles."""
        spans = _merged(
            each for each in self.find(source) if not source.startswith("{", each.start)
        )
        literals = (
            match.span(match.lastindex or 0) for match in re.finditer(_LITERAL, source, re.DOTALL)
        )
        inside = (
            Span(max(start, each.start), min(end, each.end))
            for start, end in (literals if spans else ())
            for each in spans
        )
        return _without(source, inside)

    @property
    def knows_any(self) -> bool:
        return bool(self._known)

    def starred(self, data: bytes) -> bytes:
        """With a star for each byte of a known value, so that it can be written back in place."""
        text, pieces, at = data.decode(errors="surrogateescape"), [], 0
        for start, end, *_ in _merged(self._find_known(text)):
            pieces += [text[at:start], "*" * len(text[start:end].encode(errors="surrogateescape"))]
            at = end
        return "".join([*pieces, text[at:]]).encode(errors="surrogateescape")

    def command(self, arguments: Sequence[str]) -> str:
        """Secrets are hidden before the command is shortened, which could cut one in two."""
        words = [
            printable(each.encode(errors="replace").decode()) for each in arguments[:_MAX_WORDS]
        ]
        line = " ".join(words)
        spans = _merged([*_in_arguments(words), *self._find_known(line)])
        cleaned, start = [], 0
        for word in words:
            hidden = _without(line, spans, start, start + len(word))
            cleaned.append(hidden if hidden == HIDDEN else shlex.quote(hidden))
            start += len(word) + 1
        return " ".join(cleaned)[:_MAX_CHARACTERS]

    def stream(self) -> "Stream":
        """For one source of text that comes in pieces. It sees what is learnt later, too."""
        return Stream(self)

    def find(self, text: str) -> list[Span]:
        return [*self._find_known(text), *patterns.find(text)]

    def _hide(self, text: str) -> str:
        return _without(text, self.find(text)) if len(text) >= names.SHORTEST else text

    def _find_known(self, text: str) -> Iterator[Span]:
        for value in self._known:
            yield from _pieces(text, value)

    def _unfinished_at(self, text: str, earliest: int = 0) -> int:
        starts = (_start_of_unfinished(text, value, earliest) for value in self._known)
        return min(starts, default=len(text))

    def _cut_off(self, text: str) -> Iterator[Span]:
        if len(text) - (start := self._unfinished_at(text)) >= _SHORTEST_PIECE:
            yield Span(start, len(text))

    def _cut_into(self, text: str) -> Iterator[Span]:
        backwards = text[:_MAX_KNOWN_CHARACTERS][::-1]
        for value in self._known:
            length = len(backwards) - _start_of_unfinished(backwards, value[::-1], 0)
            if length >= _SHORTEST_PIECE:
                yield Span(0, length)

    def _learn_spans(self, text: str, spans: Iterable[Span]) -> None:
        for span in filter(lambda each: each.is_secret, spans):
            value = text[span.start : span.end]
            if not text.endswith("://", 0, span.start):
                self._learn(value)
            elif ":" in value or names.looks_random(value):  # a user's name is an ordinary word
                self._learn(value.partition(":")[2] or value)

    def _learn(self, value: str) -> None:
        """A path, as in ``SSH_KEY=/home/me/key``, only says where a secret is."""
        if len(value) >= names.SHORTEST and not (value[0] == "/" and os.path.lexists(value)):
            new = (each for each in _spellings(value) if len(each) >= names.SHORTEST)
            self._known = list(dict.fromkeys([*self._known, *new]))[:_MAX_KNOWN]
            self._hide_word.cache_clear()


class Stream:
    """Text that comes in pieces. However it is split, the same secrets are hidden.

    Only what could still turn out to be a secret is held back, up to a bound.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._passed = ""
        """The end of what has been given back, as it came: it may name the secret that follows."""
        self._held = ""

    def feed(self, text: str) -> str:
        """Returns what is safe to store by now."""
        text, start = self._passed + self._held + text, len(self._passed)
        spans = self._secrets.find(text)
        end = min(
            self._secrets._unfinished_at(text, start),
            self._start_of_prefix(text, start),
            *(each.start for each in spans if each.is_open),
        )
        end = next((each.start for each in _merged(spans) if each.start < end < each.end), end)
        end = max(start, end)
        self._passed, self._held = text[max(end - patterns.CONTEXT, 0) : end], text[end:]
        if len(self._held) > _MAX_HELD:  # only a secret is so long, and its ends show where it ends
            self._held = self._held[: _MAX_HELD // 4] + self._held[-_MAX_HELD // 2 :]
        return _without(text, spans, start, end) if end > start else ""

    def close(self) -> str:
        """Returns the rest. A known value that was only begun is hidden too."""
        text, start = self._passed + self._held, len(self._passed)
        self._passed = self._held = ""
        spans = [*self._secrets.find(text), *self._secrets._cut_off(text)]
        return _without(text, spans, start) if len(text) > start else ""

    @staticmethod
    def _start_of_prefix(text: str, earliest: int) -> int:
        if not text[-1:].isalnum() and not text.endswith("_"):
            return len(text)
        starts = {_start_of_unfinished(text, prefix, earliest) for prefix in patterns.PREFIXES}
        return min((at for at in starts if patterns.starts_a_word(text, at)), default=len(text))
