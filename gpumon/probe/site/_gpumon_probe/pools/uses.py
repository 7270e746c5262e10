"""What code does with each name, read from its bytecode, since ``python -c`` leaves no source.

A name is spelled ``hoard`` as a global or a closure's variable, ``.hoard`` as an attribute,
``'hoard`` as a string, and ``grow:hoard`` as a parameter. ``table(k)`` is what a call of
``table`` returns. Any use that is not recognised is a READ.
"""

from __future__ import annotations

import builtins
import dis
import functools
import re
import sys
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

# Of what a call returns. These leave it as it is, and keep no hold of it.
LOOK = "look"  # len(f(k)), f(k).sum(), f(k) * 2
ELEMENT = "element"  # f(k)[0], which is then put to any use
PART = "part"  # f(k)[i] or a loop over f(k), likewise

EVERY_GLOBAL = "globals()"
"""The name that is read by code that looks a global up by a name that it computes."""

Uses = dict[str, frozenset[str]]

_ADDERS = ("append", "appendleft", "extend", "extendleft", "insert", "add", "update")
_LOOKUPS = ("getattr", "get", "setdefault", "hasattr", "setattr")
_LOOKERS = re.compile(  # as methods, or as functions of their first argument
    "len|int|float|bool|str|bytes|sum|min|max|any|all|mean|std|var|prod|dot|norm|argm(in|ax)"
    "|shape|size|ndim|nbytes|dtype|numel|item|copy|clone|tolist|tobytes|count|index|get|decode"
)
_COMPUTES = re.compile("add|test|BINARY_.*|UNARY_.*|(COMPARE|CONTAINS)_OP|TO_BOOL|POP_JUMP.*")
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
_NULL_IS_FIRST = (3, 11) <= sys.version_info < (3, 13)  # the NULL that goes with a callable
_PUSHES = ("global", "local", "constant", "push")
_OPERATORS = {"[]": "item", "+": "add", "+=": "add", "|": "add", "|=": "add"}
_REACHES = {"DUP_TOP": 1, "DUP_TOP_TWO": 2, "ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}


class _Step(NamedTuple):
    does: str
    value: Any
    pushes: int  # less what it pops
    offset: int
    is_in_place: bool = False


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
            value = _REACHES.get(each.opname, each.argval)
            is_in_place = each.opname.startswith("INPLACE_") or (
                each.opname == "BINARY_OP" and each.argrepr.endswith("=")
            )
            steps.append(_Step(does, value, pushes, each.offset, is_in_place))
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

    def of_call(self, at: int) -> set[str]:
        """The uses of what is returned by the function that this step loads."""
        step = self.steps[at]
        is_method = step.does == "attribute" and step.pushes > 0
        call_at = self._taker(at, above=int(is_method or step.pushes > 1))[0]
        if self.steps[call_at].does != "call":
            return {READ}
        begin = at
        while begin and self.steps[begin].does == "attribute":
            begin -= 1
        begin -= _NULL_IS_FIRST and not is_method and self.steps[begin - 1].does == "PUSH_NULL"
        # A call that it is only passed to takes more than these steps pushed.
        depth = sum(each.pushes for each in self.steps[begin : call_at + 1])
        return self._looks(begin, call_at, ()) if depth == 1 else {READ}

    def _looks(self, begin: int, at: int, through: tuple[str, ...]) -> set[str]:
        """The uses of the value of the expression whose steps these are."""
        taken_at, above = self._taker(at)
        taker = self.steps[taken_at]
        if taker.is_in_place:
            return {READ if above else LOOK}
        if taker.does in ("item", "BINARY_SLICE") and above:
            if self._looks(begin, taken_at, through) <= {LOOK}:
                return {LOOK}
            key = self.steps[at + 1]
            is_index = taken_at == at + 2 and key.does != "local" and type(key.value) is int
            return {ELEMENT if is_index else PART}
        if taker.does == "GET_ITER":
            return {ELEMENT}
        if taker.does == "store local" and not above and taker.value not in through:
            loads = [n for n, step in enumerate(self.steps) if step[:2] == ("local", taker.value)]
            return {use for n in loads for use in self._looks(n, n, (*through, taker.value))}
        if taker.does == "call":
            is_look = taker.value == above + 1 and self._follows_looker(begin)
        elif taker.does == "attribute":
            is_look = not above and bool(_LOOKERS.fullmatch(taker.value))
        else:
            is_look = bool(_COMPUTES.fullmatch(taker.does))
        return {LOOK if is_look else READ}

    def _follows_looker(self, at: int) -> bool:
        """A ``norm`` of the user's own might work in place."""
        before = [step[:2] for step in self.steps[:at] if step.does != "PUSH_NULL"][-2:]
        if not before or not _LOOKERS.fullmatch(str(before[-1][1])):
            return False
        if before[-1][0] == "global":
            return hasattr(builtins, before[-1][1])
        return before[-1][0] == "attribute" and before[0][1] in ("np", "numpy", "linalg", "torch")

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
    for at, (does, value, pushes, *_) in enumerate(reader.steps):
        if does in ("global", "attribute"):
            is_called = does == "global" and pushes > 1
            uses = {READ} if is_called else reader.of_value(at)
            name = value if does == "global" else f".{value}"
            found += [(name, uses), (f"{name}(k)", reader.of_call(at))]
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
