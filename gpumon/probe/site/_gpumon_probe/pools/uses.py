"""What code does with each name, read from its bytecode, since ``python -c`` leaves no source.

A name is spelled ``hoard`` as a global or a closure's variable, ``.hoard`` as an attribute,
``'hoard`` as a string, and ``grow:hoard`` as a parameter. Any use that is not recognised is a READ.
"""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Iterable
from types import CodeType
from typing import Any, NamedTuple

READ = "read"
STORE = "store"  # x = ...
TEST = "test"  # x is None, hasattr(y, "x")
ADD = "add"  # x.append(...), x += ...
SET_ITEM = "set item"  # x[k] = ...
ADD_WITHIN = "add within"  # x[k].append(...)
ITEM = "item"  # x["name"]
ATTRIBUTE = "attribute"  # x.name

EVERY_GLOBAL = "globals()"
"""The name that is read by code that looks a global up by a name that it computes."""

Uses = dict[str, frozenset[str]]

_ADDERS = ("append", "appendleft", "extend", "extendleft", "insert", "add", "update")
_LOOKUPS = ("getattr", "get", "setdefault", "hasattr", "setattr")
_NOISE = ("NOP", "EXTENDED_ARG", "NOT_TAKEN", "KW_NAMES", "PRECALL")
_FAMILIES = (  # The opcodes of Python 3.9 to 3.14, by what they mean here.
    ("global", "LOAD_(GLOBAL|NAME|DEREF|CLASSDEREF|FROM_DICT_OR_.*)"),
    ("local", "LOAD_FAST.*"),
    ("attribute", "LOAD_(ATTR|METHOD|SUPER_ATTR)|IMPORT_FROM"),
    ("constant", "LOAD_CONST"),
    ("store global", "(STORE|DELETE)_(GLOBAL|NAME|DEREF)"),
    ("store local", "STORE_FAST"),
    ("store attribute", "(STORE|DELETE)_ATTR"),
    ("item", "BINARY_SUBSCR"),
    ("add", "(INPLACE|BINARY)_(ADD|OR)"),
    ("call", "CALL|CALL_(FUNCTION|METHOD|KW|FUNCTION_KW)"),
    ("test", "POP_TOP|POP_JUMP.*_NONE"),
    ("push", "LOAD_(CLOSURE|SMALL_INT|COMMON_CONSTANT)|PUSH_NULL|BUILD_(LIST|MAP|SET|TUPLE)"),
    ("copy", "COPY|DUP_TOP.*"),
    ("swap", "SWAP|ROT_.*"),
    ("jump", "FOR_ITER|JUMP_FORWARD"),
)
_PUSHES = ("global", "local", "constant", "push")
_OPERATORS = {"[]": "item", "+": "add", "+=": "add", "|": "add", "|=": "add"}
_REACHES = {"DUP_TOP": 1, "DUP_TOP_TWO": 2, "ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}


class _Step(NamedTuple):
    does: str
    value: Any
    pushes: int  # less what it pops
    offset: int


@functools.cache
def _family(opname: str) -> str:
    return next((name for name, pattern in _FAMILIES if re.fullmatch(pattern, opname)), opname)


def _steps(code: CodeType) -> list[_Step]:
    steps, carried = [], 0
    for each in dis.get_instructions(code):
        does = _family(each.opname)
        pushes = carried + dis.stack_effect(each.opcode, each.arg, jump=does == "jump")
        carried = pushes if each.opname in _NOISE else 0
        if each.opname == "BINARY_OP":
            does = _OPERATORS.get(each.argrepr, does)
        if len(pair := re.findall("(LOAD|STORE)_FAST", each.opname)) == 2:  # from Python 3.13
            for verb, name in zip(pair, each.argval):
                does, pushes = ("local", 1) if verb == "LOAD" else ("store local", -1)
                steps.append(_Step(does, name, pushes, each.offset))
        elif each.opname not in _NOISE:
            steps.append(_Step(does, _REACHES.get(each.opname, each.argval), pushes, each.offset))
    return steps


class _Reader:
    def __init__(self, code: CodeType) -> None:
        self.steps = _steps(code)
        self._targets = {each.offset for each in dis.get_instructions(code) if each.is_jump_target}
        self._locals: dict[str, set[str]] = {}

    def of_local(self, name: str) -> set[str]:
        if name not in self._locals:
            self._locals[name] = {READ}  # if it is assigned to itself
            loads = [at for at, step in enumerate(self.steps) if step[:2] == ("local", name)]
            self._locals[name] = {use for at in loads for use in self.of_value(at)}
        return self._locals[name]

    def of_value(self, at: int) -> set[str]:
        """The uses of what the step at this index leaves on the stack."""
        taken_at, above = self._taker(at)
        taker = self.steps[taken_at]
        if taker.does == "IS_OP" or (taker.does == "test" and not above):
            return {TEST}
        if above == 0:
            return self._of_top(at, taken_at)
        if above == 1 and taker.does in ("item", "STORE_SUBSCR"):
            key = self.steps[taken_at - 1]
            if taken_at == at + 2 and key.does == "constant" and isinstance(key.value, str):
                return {ITEM}
            if taker.does == "STORE_SUBSCR":
                return {SET_ITEM}
            if key[:2] == ("constant", -1) and taken_at == at + 2 and self._follows_append(at):
                return {ADD}
            return {ADD_WITHIN if self.of_value(taken_at) == {ADD} else READ}
        if above == 1 and taker.does == "add":
            after = next(step for step in self.steps[taken_at + 1 :] if step.does != "swap")
            if after[:2] == (f"store {self.steps[at].does}", self.steps[at].value):
                return {ADD}
        return {READ}

    def _follows_append(self, at: int) -> bool:
        """Whether the only way to this step is past an append to what it loads."""
        for earlier in range(at - 1, -1, -1):
            since, until = self.steps[earlier].offset, self.steps[at].offset
            if any(since < target <= until for target in self._targets):
                break
            if self.steps[earlier][:2] == self.steps[at][:2]:
                return (
                    self.steps[at].does != "attribute" and self.steps[earlier + 1].value == "append"
                )
        return False

    def _of_top(self, at: int, taken_at: int) -> set[str]:
        taker = self.steps[taken_at]
        if taker.does == "attribute" and taker.value == "setdefault":
            call_at = self._taker(taken_at, above=taker.pushes)[0]
            is_added = self.steps[call_at].does == "call" and self.of_value(call_at) <= {ADD, TEST}
            return {ADD if is_added else READ}
        if taker.does == "attribute" and taker.value in _ADDERS:
            return {ADD}
        if taker.does in ("attribute", "store attribute"):
            return {ATTRIBUTE}
        if taker.does == "copy" and self.steps[taken_at + 1].does == "attribute":  # x.name += ...
            return {ATTRIBUTE}
        if taker.does == "store local":
            return self.of_local(taker.value)
        before = [step.value for step in self.steps[:at] if step.does != "PUSH_NULL"][-2:]
        if taker.does == "call" and before == [self.steps[at].value, "len"]:  # x[len(x)] = ...
            return {SET_ITEM if self.steps[taken_at + 1].does == "STORE_SUBSCR" else READ}
        return {READ}

    def of_result(self, at: int) -> set[str]:
        """The uses of what a function that takes no arguments returns."""
        at += 1 + (self.steps[at + 1].does == "PUSH_NULL")
        is_asked = self.steps[self._taker(at)[0]].does == "CONTAINS_OP"
        return {ITEM} if is_asked else self.of_value(at)

    def of_string(self, at: int) -> set[str]:
        """The uses of the variable that a string constant may name."""
        taken_at, above = self._taker(at)
        does = self.steps[taken_at].does
        if does == "item" and not above:
            return self.of_value(taken_at)
        if does == "BUILD_MAP" or (does == "STORE_SUBSCR" and not above):
            return {STORE}
        if does == "CONTAINS_OP" and above:
            return {TEST}
        named = [each.value for each in self.steps[max(at - 4, 0) : at] if each.does != "constant"]
        called = next((name for name in reversed(named) if name in _LOOKUPS), None)
        if does != "call" or called is None:
            return {READ}
        return {STORE} if called in ("hasattr", "setattr") else self.of_value(taken_at)

    def _taker(self, at: int, above: int = 0) -> tuple[int, int]:
        """The index of the step that takes a value off the stack, and how many lie on it then."""
        while at + 1 < len(self.steps):
            at += 1
            step = self.steps[at]
            if step.does in ("copy", "swap"):
                is_taker = step.value > above
            else:
                is_taker = not above and step.does not in _PUSHES
            if is_taker or above + step.pushes <= 0:
                break
            above += step.pushes
            if step.does == "jump":  # past the loop of an inlined comprehension, or an else
                at = sum(each.offset < step.value for each in self.steps) - 1
        return at, above


@functools.lru_cache(maxsize=4096)
def _of(code: CodeType) -> Uses:
    reader = _Reader(code)
    found: list[tuple[str, set[str]]] = []
    evaluates = not {"eval", "exec"}.isdisjoint(code.co_names)
    for at, (does, value, pushes, _) in enumerate(reader.steps):
        if does in ("global", "attribute"):
            is_called = does == "global" and pushes > 1
            uses = {READ} if is_called else reader.of_value(at)
            found.append((value if does == "global" else f".{value}", uses))
            if value == "globals" and not reader.of_result(at) <= {ITEM, ADD}:
                found.append((EVERY_GLOBAL, {READ}))
        elif does in ("store global", "store attribute"):
            found.append((value if does == "store global" else f".{value}", {STORE}))
        elif does == "IMPORT_NAME":
            found.append((f"'{value}", {ATTRIBUTE}))
        elif does == "constant" and isinstance(value, str):
            if value.isidentifier():
                found.append((f"'{value}", reader.of_string(at)))
            if evaluates:
                found += [(f"'{word}", {READ}) for word in re.findall(r"\w+", value)]
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        uses = {READ} if name in code.co_cellvars else reader.of_local(name)
        found.append((f"{code.co_name}:{name}", uses))
    table: Uses = {}
    merge(table, found)
    return table


def merge(table: Uses, more: Iterable[tuple[str, Iterable[str]]]) -> None:
    for name, uses in more:
        table[name] = table.get(name, frozenset()).union(uses)


def note(table: Uses, code: CodeType) -> None:
    """Add this code, and all that it defines. A module's own lines have run, and do not count."""
    if code.co_name != "<module>":
        merge(table, _of(code).items())
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            note(table, constant)
