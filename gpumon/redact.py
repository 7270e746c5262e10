"""Commands and text as they may be stored and shown: without tokens and passwords."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from gpumon.units import printable

HIDDEN = "***"
_MAX_CHARACTERS = 2000
_MAX_WORDS = 200
_MAX_KNOWN = 200
_SHORTEST = 6
"""Hiding a shorter value wherever it occurs would hide ordinary words and numbers."""
_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credentials?|webhook(?:[-_]?url)?|"
    r"(?:api|access|auth|private|secret|wandb|account|license)[-_]?key)"
)
_OPTION = re.compile(rf"-[\w.-]{{0,60}}{_NAME}|--(?:pass|auth|cookie|on-alert)", re.IGNORECASE)
_VARIABLE = re.compile(rf"(?:{_NAME}|_KEY|_PASS|_PAT)$(?<!^PWD)(?<!OLDPWD)", re.IGNORECASE)
_LEAD = (
    rf"(?:{_NAME}|--pass|--auth|(?-i:_KEY|_PASS))[\"']?\s?[=:]\s?"
    rf"|(?<![\w-])-[\w-]{{0,60}}{_NAME}(?:[\"'],)?[ \t]+"
    r"|authorization[\"']?:\s?[\"']?(?:basic|token)\s+|bearer\s+|[?&](?:sig|signature|key)="
)
_NAMED = re.compile(
    rf"(?:{_LEAD})(?:\"([^\"\n]{{1,500}})\"|'([^'\n]{{1,500}})'|[\"']?([^\s\"'&]+))", re.IGNORECASE
)
_WHOLE_WORD = re.compile(rf"(?:[\w.-]{{0,60}}{_NAME}|--on-alert)=(.+)", re.IGNORECASE | re.DOTALL)
_BY_FORM = re.compile(
    r"://([^/\s@]{1,200})@"
    r"|(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)"
    r"|\b((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abpr]-|AKIA|ASIA|nvapi-|AIza)[\w-]{16,}"
    r"|eyJ[\w-]{8,2000}\.eyJ[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----([\w\s+/=]+)"
)
_IN_CODE = re.compile(
    rf"(?:{_NAME}|(?-i:_KEY))[\"'\]]{{0,2}}\s?[=:]\s?[\"']([^\"'\s\\{{]{{{_SHORTEST},}})[\"']",
    re.IGNORECASE,
)
_HINTS = ("token", "secret", "pass", "pwd", "cred", "key", "auth", "bearer", "webhook", "sig")
_HARMLESS = re.compile(r"[-+\d.,e]+\w{0,3}[,;)]?|<.*|None[,)]?|True[,)]?|False[,)]?")


def _value(match: re.Match[str]) -> str:
    return match[match.lastindex or 0]


def _hidden(match: re.Match[str]) -> str:
    start, end = (edge - match.start() for edge in match.span(match.lastindex or 0))
    return match[0][:start] + HIDDEN + match[0][end:]


def _hidden_unless_harmless(match: re.Match[str]) -> str:
    """Output is full of ``ms/token: 12.3`` and ``eos_token=<end>``."""
    is_harmless = len(_value(match)) < _SHORTEST or _HARMLESS.fullmatch(_value(match))
    return match[0] if is_harmless else _hidden(match)


def _cleaned(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words without their secrets, and the secrets."""
    words, secrets = [], []

    def hide(match: re.Match[str]) -> str:
        secrets.append(_value(match))
        return _hidden(match)

    hide_next = False
    for argument in arguments[:_MAX_WORDS]:
        word = printable(argument[:_MAX_CHARACTERS].encode(errors="replace").decode())
        if hide_next:
            secrets.append(word)
            word = HIDDEN
        elif (whole := _WHOLE_WORD.fullmatch(word)) is not None:
            word = hide(whole)
        else:
            word = _BY_FORM.sub(hide, _NAMED.sub(hide, word))
        words.append(word)
        hide_next = bool(_OPTION.fullmatch(argument))
    return words, secrets


def shown(arguments: Sequence[str]) -> str:
    words = (each if each == HIDDEN else shlex.quote(each) for each in _cleaned(arguments)[0])
    return " ".join(words)[:_MAX_CHARACTERS]


def names_a_secret(variable: str) -> bool:
    return bool(_VARIABLE.search(variable))


def in_code(source: str) -> str:
    """Only literals are hidden, so that the code still compiles."""
    return _BY_FORM.sub(_hidden, _IN_CODE.sub(_hidden, source))


class Secrets:
    """Hides what looks like a secret, and the values that it has been shown to be secrets."""

    def __init__(self) -> None:
        self._known: list[str] = []

    def learn_variables(self, environment: Mapping[str, str]) -> None:
        """A path, as in ``SSH_KEY=/home/me/key``, only says where a secret is."""
        values = (value for name, value in environment.items() if names_a_secret(name))
        self._learn(each for each in values if not (each[:1] == "/" and os.path.lexists(each)))

    def learn_arguments(self, arguments: Sequence[str]) -> None:
        self._learn(_cleaned(arguments)[1])

    def hide(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, HIDDEN)
        lowered = text.lower()
        if any(hint in lowered for hint in _HINTS):
            text = _NAMED.sub(_hidden_unless_harmless, text)
        return _BY_FORM.sub(_hidden, text)

    def _learn(self, values: Iterable[str]) -> None:
        known = {*self._known, *(each for each in values if len(each) >= _SHORTEST)}
        self._known = sorted(known, key=len, reverse=True)[:_MAX_KNOWN]
