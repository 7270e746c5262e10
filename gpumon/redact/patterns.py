"""Where in a text the secrets are that their name or their form gives away.

Each pattern begins with a literal, and is compiled and run only on a text that has it, which is
many times faster than one pattern of alternatives. Each also matches a secret that the end of the
text has cut off, so that a stream knows what to hold back.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpumon.redact.names import SHORTEST, Odds, is_secret, odds_of, odds_under

CONTEXT = 600
"""No pattern looks further back than this from the start of a secret."""

PREFIXES = (
    *("hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "sk-", "xoxa-"),
    *("xoxb-", "xoxp-", "xoxr-", "AKIA", "ASIA", "nvapi-", "AIza", "wandb_v1_", "eyJ"),
)
_NAME_PARTS = (
    *("token", "secret", "pass", "pwd", "cred", "key", "auth", "cookie", "webhook", "sig"),
    *("_pat", "login", "--on-"),
)
_OF_PASSWORDS = ("pass", "pwd", "secret")
"""Their values may be all digits."""
_COLOUR = r"(?:\x1b\[[\d;]{0,20}m){0,3}"
_WORD = r"[^\s\"'&\x1b]"
_NUMBER = r"[-+\d.,e]{1,15}[a-z%/]{0,3}[,;)\]}]{0,3}"
_SEPARATOR = (
    r"(?!ed|ing|i[sz]er|nal)"  # passed, tokenizer, signal
    rf"[\w.-]{{0,40}}(?![\w.-])(?P<after>(?:\\{{0,3}}[\"'])?){_COLOUR}\]?"
    rf"(?:[ \t]{{0,40}}(?P<sign>=>|[=:,])|(?=[ \t]))[ \t]{{0,40}}(?![ \t]){_COLOUR}"
)
_VALUE = (
    r"(?:b?(?P<quote>\\{0,3}[\"'])(?P<quoted>[^\n]{0,8192}?)(?:(?<!\\)(?P=quote)|\Z)"
    rf"|(?:b?\\{{0,3}}[\"'])?(?P<bare>{_WORD}{{0,256}}))"
)
_HARMLESS = r"<.{0,40}>.{0,3}|<\w+|(?:None|True|False|null|true|false)[,;)\]}]*|--\w.*"
_AFTER_A_PHRASE = {
    "bearer": r"bearer[ \t]{1,9}",
    "authorization": r"authorization[\\\"']{0,3}: ?[\\\"']{0,3}(?:basic|token)[ \t]{1,9}",
    "hooks.slack.com/": r"hooks\.slack\.com/(?:services|workflows|triggers)/",
    "/api/webhooks/": r"/api/webhooks/",
    "curl ": r"curl (?:[^\n]{0,200}? )?(?:-u|--user)[ =]?[\"']?[^\s:]{0,60}:",
    "sshpass ": r"sshpass -p ?[\"']?",
    "login ": r"login (?:[^\n]{0,200}? )?-p [\"']?",
}
_IN_A_COMMAND = _AFTER_A_PHRASE | {"wandb login ": r"wandb login (?:--[\w=:/.-]+ )*(?!-)[\"']?"}
_GAP = 300
"""Between two lines of a PEM key there may be escapes, quotes, headers or a logger's prefix."""

_compiled = functools.cache(re.compile)


class Span(NamedTuple):
    start: int
    end: int
    is_secret: bool = True
    """If not, it may yet become one."""
    is_open: bool = False
    """Whether more text could change it."""


def starts_a_word(text: str, at: int) -> bool:
    """A colour code or an escaped newline may come before a word, though it ends in a letter."""
    before = text[max(at - 24, 0) : at]
    return not re.search(r"\w\Z", before) or bool(re.search(r"(?:\\[nrt]|\[[\d;]*m)\Z", before))


def find(text: str, is_command: bool = False) -> Iterator[Span]:
    """In a command, a secret's name is believed even of a value that is short, or a number."""
    lowered = text.encode("ascii", "replace").lower().decode()  # str.lower can change the length
    for part in _NAME_PARTS:
        if part in lowered:
            yield from _named(text, lowered, part, is_command)
    for phrase, pattern in (_IN_A_COMMAND if is_command else _AFTER_A_PHRASE).items():
        if phrase in lowered:
            for match in _compiled(f"{pattern}({_WORD}*)").finditer(lowered):
                yield from _span(match, len(match[1]) >= SHORTEST)
    for prefix in PREFIXES:
        if prefix in text:
            yield from _tokens(text, prefix)
    if "://" in text:
        for match in _compiled(r"://([^/\s]{0,500}(?=@)|[^/\s]{0,500}\Z)").finditer(text):
            rest = _compiled(r"[^/\s]{0,500}\Z").match(text, match.start(1))
            has_user = match.end() < len(text) or "@" in match[1]
            yield Span(*match.span(1), has_user, bool(rest))
    if "PRIVATE KEY" in text:
        yield from _private_keys(text)


def _span(match: re.Match[str], is_found: bool) -> Iterator[Span]:
    is_open = match.end() == len(match.string)
    if is_found or is_open:
        yield Span(*match.span(1), is_found, is_open)


def _tokens(text: str, prefix: str) -> Iterator[Span]:
    rest = r"[\w.-]*" if prefix == "eyJ" else r"[\w-]*"
    for match in _compiled(f"({prefix}{rest})", re.ASCII).finditer(text):
        if starts_a_word(text, match.start()):
            body = match[0][len(prefix) :]
            is_function = re.fullmatch(r"[a-z]+(?:_[a-z]+)+", body)  # hf_hub_download_file
            yield from _span(match, len(body) >= 16 and not is_function)


def _private_keys(text: str) -> Iterator[Span]:
    begin = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    gap = rf"(?:(?!-----END).){{0,{_GAP}}}?"
    lines = rf"(?:{gap}[A-Za-z0-9+/=]{{40,}})*"
    last_line = rf"(?:{gap}(?P<end>(?=-----END))|(?:\s|\\+[nr]){{0,9}}[A-Za-z0-9+/=]*)"
    for match in _compiled(f"{begin}({lines}{last_line})", re.DOTALL).finditer(text):
        is_open = match["end"] is None and len(text) - match.end() < _GAP + 40
        yield Span(*match.span(1), bool(match[1].strip()), is_open)


def _named(text: str, lowered: str, part: str, is_command: bool) -> Iterator[Span]:
    # A log may have `tokens: 512` on every line, which is quicker to pass over in the pattern.
    ordinary = r"\n" if part in _OF_PASSWORDS else rf"[(\[]|{_NUMBER}\s"
    skip = "" if is_command else rf"(?!{ordinary}|[^\s\"']{{1,{SHORTEST - 1}}}\s)"
    pattern, at = _compiled(part + _SEPARATOR + skip + _VALUE), 0
    while match := pattern.search(lowered, at):
        at = match.start() + 1
        if not (odds := _odds_at(text, match)):
            continue
        start, end = match.span("bare" if match["quote"] is None else "quoted")
        value = text[start:end]
        if match["quote"] is None and odds is not Odds.SURE:
            value = re.split(r"[,;)\]}\\]", value)[0]
            end = start + len(value)
        is_found = is_secret(odds, value) and not _is_harmless(value, part, is_command)
        if is_found and end == match.end() and (rest := _compiled(f"{_WORD}*").match(text, end)):
            end = rest.end()
        is_open = max(end, match.end()) == len(text)
        if is_found or is_open:
            yield Span(start, end, is_found, is_open)
        if is_found:
            at = max(at, end)


def _odds_at(text: str, match: re.Match[str]) -> Odds:
    """Of the name in which the match begins."""
    name_end = match.start("after")
    backwards = _compiled(r"[\w.-]*").match(text[max(name_end - 100, 0) : name_end][::-1])
    start = name_end - (backwards.end() if backwards else 0)
    name = text[start:name_end]
    if text[start - 1 : start] in ("[", ";"):
        name = re.sub(r"^\d+m", "", name)  # the end of a colour code
    if not odds_of(name):
        return Odds.NONE
    odds = odds_under(text[max(start - 200, 0) : start], name)
    if match["sign"] == "," and not match["after"]:
        return Odds.NONE
    if match["sign"] in (None, ",") and not name.startswith("-"):  # in a sentence, or a list
        return Odds.POSSIBLE if odds is Odds.SURE or name in ("key", "login") else Odds.NONE
    is_in_address = text[start - 1 : start] in ("?", "&") and text[start - 2 : start - 1].isalnum()
    return Odds.SURE if is_in_address and name.lower().endswith(("sig", "ture", "key")) else odds


def _is_harmless(value: str, part: str, is_command: bool) -> bool:
    """Output is full of ``ms/token: 12.3`` and ``end_token=<end>``."""
    if not value or re.fullmatch(_HARMLESS, value):
        return True
    if is_command:
        return False
    is_count = part not in _OF_PASSWORDS and re.fullmatch(_NUMBER, value)
    return len(value) < SHORTEST or bool(is_count)
