"""Whether a name, such as a variable's or an option's, says that its value is a secret."""

import enum
import functools
import re

SHORTEST = 6
"""Hiding a shorter value wherever it occurs would hide ordinary words and numbers."""

_SECRET_ENDINGS = (
    *("token", "secret", "password", "passwd", "passphrase", "pwd", "credential", "credentials"),
    *("webhook", "webhookurl", "apikey", "accesskey", "authkey", "privatekey", "secretkey"),
    *("wandbkey", "accountkey", "licensekey"),
)
_AMBIGUOUS = frozenset(
    {"key", "keys", "tokens", "secrets", "passwords", "pass", "pat", "auth", "cookie", "creds"}
    | {"sig", "signature", "login"}
)
_SECRET_OPTIONS = frozenset({"--pass", "--auth", "--cookie", "--on-alert", "--on-end"})
_ORDINARY_BEFORE = frozenset(
    {"eos", "bos", "pad", "unk", "sep", "cls", "mask", "stop", "next", "first", "per", "max"}
    | {"num", "sort", "cache", "public", "partition", "autotune", "tuning"}
)
_ORDINARY_LAST = frozenset(
    {"file", "path", "dir", "sock", "name", "type", "id", "ids", "url", "uri", "endpoint", "host"}
    | {"user", "username", "method", "mode", "backend", "provider", "format"}
)
_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"


class Odds(enum.IntEnum):
    """That a name's value is a secret."""

    NONE = 0
    POSSIBLE = 1
    """``key``: only a value that looks random is one."""
    LIKELY = 2
    """``HF_TOKEN_READ``: any value is one, but a number or a short word."""
    SURE = 3


@functools.lru_cache(maxsize=4096)
def odds_of(name: str) -> Odds:
    """Digits are not words, so ``GH_TOKEN_2`` is read as ``GH_TOKEN``."""
    words = [each.lower() for each in re.findall(_WORD, name)]
    if not words or name in ("PWD", "OLDPWD") or _ORDINARY_BEFORE & set(words[-2:-1]):
        return Odds.NONE
    if name in _SECRET_OPTIONS or "".join(words).endswith(_SECRET_ENDINGS):
        return Odds.SURE
    if words[-1] in _ORDINARY_LAST:
        return Odds.NONE
    is_variable = name.isupper() and len(words) > 1
    if is_variable and words[-1] in ("key", "pass", "pat"):
        return Odds.SURE
    if any(word.endswith(_SECRET_ENDINGS) or word in _AMBIGUOUS for word in words):
        return Odds.LIKELY if is_variable else Odds.POSSIBLE
    return Odds.NONE


def odds_under(parents: str, name: str) -> Odds:
    """``parents`` is the text before the name: a ``key`` under ``wandb`` is no cache's key."""
    odds = odds_of(name)
    if odds is Odds.POSSIBLE and name.lower().endswith("key"):
        services = (
            r"(?<![a-z])(?:wandb|api|auth|credentials?|secrets?|openai|anthropic|comet|neptune"
            r"|mlflow|clearml|huggingface|hf|aws|s3|azure|gcp|github|kaggle|slack)(?![a-z])"
        )
        # In a nested dict or in YAML, the parent is still open: no brace has closed since.
        parent = services + r"(?:[\w\"'\\]*\s?[:=]\s*(?:\w*[{(]|\n)[^})]*|\.)?[\"'\\]*$"
        if re.search(services, name.lower()) or (
            name.lower() == "key" and re.search(parent, parents.lower())
        ):
            return Odds.SURE
    return odds


def looks_random(value: str) -> bool:
    """Unlike ``input_ids``, ``model.layers.10.weight`` or a path."""
    if not re.fullmatch(r"(?![/.~-])[\w+/=.~:!@#$%^*-]{12,}", value, re.ASCII):
        return False
    if not re.search("[A-Za-z]", value):
        return False
    runs = re.findall("[A-Za-z0-9]{8,}", value)
    if any(re.search(r"\d[A-Za-z]+\d", run) or len(run) >= 24 for run in runs):
        return True
    return not re.search("[./_:=]", value) and bool(re.search(r"\d|-.*-", value))


def is_secret(odds: Odds, value: str) -> bool:
    if odds is Odds.LIKELY:
        ordinary = r"[-+\d.,e]+\w{0,3}|[A-Za-z_-]{0,11}|[/~.].*"
        return not re.fullmatch(ordinary, value)
    return odds is Odds.SURE or (odds is Odds.POSSIBLE and looks_random(value))
