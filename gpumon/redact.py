"""Command lines as they may be stored and shown: without tokens and passwords."""

import re
import shlex
from collections.abc import Sequence

from gpumon.units import printable

_MAX_CHARACTERS = 2000
_HIDDEN = "***"
_NAME = r"(?:token|secret|passw(?:or)?d|pwd|credentials?|(?:api|access|auth|private|wandb)[-_]?key)"
_OPTION = re.compile(rf"-[\w.-]{{0,60}}{_NAME}", re.IGNORECASE)
_INSIDE = re.compile(
    rf"({_NAME}[\"']?\s?[=:]\s?[\"']?|(?<!\w)-[\w-]{{0,60}}{_NAME}\s+|bearer\s+)[^\s\"'&]+",
    re.IGNORECASE,
)
_IN_URL = re.compile(r"(://)[^/\s@]{1,200}(?=@)")
_KNOWN_TOKENS = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[bp]-|AKIA)[\w-]{16,}")


def shown(arguments: Sequence[str]) -> str:
    words, hide_next = [], False
    for argument in arguments[:200]:
        word = printable(argument[:_MAX_CHARACTERS].encode(errors="replace").decode())
        word = _IN_URL.sub(rf"\1{_HIDDEN}", _INSIDE.sub(rf"\1{_HIDDEN}", word))
        words.append(_HIDDEN if hide_next else shlex.quote(_KNOWN_TOKENS.sub(_HIDDEN, word)))
        hide_next = bool(_OPTION.fullmatch(argument))
    return " ".join(words)[:_MAX_CHARACTERS]
