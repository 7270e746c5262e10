"""A digest of the code that a kernel's candidates run, which a wider search space leaves as it is.

It is of the spec's syntax tree, less the space, the shapes, the other kernels, and what only those
use. Whatever is in doubt stays in, which can only cost a candidate that is run again.
"""

import ast
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpumon import spec
from gpumon.spec import Kernel
from gpumon.worker.loaded_code import digest

_BY_NAME = {"globals", "vars", "eval", "exec"}
# Any string in a spec may name one of these. A path only says where things are kept.
_VARIABLES = {name: value for name, value in os.environ.items() if "/" not in value}


class _Statement(NamedTuple):
    text: str
    uses: set[str]
    defines: set[str] | None
    """None if it may do more than define names."""


def _is_plain(value: Any) -> bool:
    """Whether its record says all there is to it, as a lambda's name does not."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    is_dtype = type(value).__name__.lower().endswith("dtype")
    return is_dtype or value is None or isinstance(value, int | float | str | range)


def _names(node: ast.AST) -> set[str]:
    """Less those that it binds itself, as a comprehension does."""
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    return {each.id for each in names} - {each.id for each in names if type(each.ctx) is ast.Store}


class SpecCode:
    def __init__(self, tree: ast.Module, namespace: dict[str, Any]) -> None:
        self._body, self._namespace = tree.body, namespace
        self._calls = [each for each in ast.walk(tree) if self._marks_kernel(each)]
        self._statements = functools.cache(self._statements_without)

    def digest_of(self, kernel: Kernel) -> str:
        hooks = {getattr(each.pre_hook, "__qualname__", "<") for each in kernel.hooked.values()}
        left_out = frozenset(self._search_space(kernel, hooks))
        statements = self._statements(left_out)
        others = {each.name for each in spec.MARKED} - {kernel.name}
        spare = _reached(statements, others.union(*map(_names, left_out)))
        own = {name for name, value in self._namespace.items() if value is kernel.function}
        used = (each.uses for n, each in enumerate(statements) if n not in spare)
        needed = {kernel.name, *own, *hooks}.union(*used)
        spare -= _reached(statements, needed)
        kept = [each for n, each in enumerate(statements) if n not in spare]
        kept = statements if any(each.uses & _BY_NAME for each in kept) else kept
        return digest(repr([sorted(hooks), *(each.text for each in kept if each.text)]).encode())

    def _marks_kernel(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Name(name)):
                return self._namespace.get(name) is spec.kernel
            case ast.Call(func=ast.Attribute(ast.Name(name), "kernel")):
                return getattr(self._namespace.get(name), "kernel", None) is spec.kernel
        return False

    def _search_space(self, kernel: Kernel, hooks: set[str]) -> Iterator[ast.AST]:
        """The nodes that only say which candidates there are."""
        has_one_hook = len(kernel.hooked) == len(kernel.space) and len(hooks) == 1
        has_plain_hooks = not hooks or (has_one_hook and "<" not in min(hooks))
        is_plain = {
            "space": has_plain_hooks and _is_plain(kernel.space),
            "shapes": _is_plain(kernel.shapes),
            "where": True,
        }
        for call in self._calls:
            assert isinstance(call, ast.Call)
            given = [*zip(is_plain, call.args, strict=False), *((k.arg, k) for k in call.keywords)]
            for name, node in given:
                value = node.value if isinstance(node, ast.keyword) else node
                if is_plain.get(name or ""):
                    yield node
                elif isinstance(value, ast.Dict) and isinstance(kernel.space, dict):
                    for key, values in zip(value.keys, value.values, strict=True):
                        if _is_plain(kernel.space.get(getattr(key, "value", ""), self)):
                            yield values
        for each in self._body if is_plain["space"] else ():
            if isinstance(each, ast.FunctionDef) and self._is_tuned(each.name, kernel):
                for call in each.decorator_list:
                    if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("autotune"):
                        yield from call.args[:1] or (k for k in call.keywords if k.arg == "configs")

    def _is_tuned(self, name: str, kernel: Kernel) -> bool:
        """Whether this is a Triton kernel whose own configs are the space."""
        value = self._namespace.get(name)
        return any(each is value or each is getattr(value, "fn", None) for each in kernel.tuners)

    def _statements_without(self, left_out: frozenset[ast.AST]) -> list[_Statement]:
        statements = []
        for statement in self._body:
            words, uses, pending = [], set(), list[Any]([statement])
            while pending:
                if isinstance(node := pending.pop(), list):
                    pending += ["]", *node, "["]
                elif not isinstance(node, ast.AST):
                    words += [repr(node), _VARIABLES.get(node, "")]
                elif node not in left_out:
                    words.append(type(node).__name__)
                    uses |= {node.id} if isinstance(node, ast.Name) else set()
                    pending += [value for _, value in ast.iter_fields(node)]
            is_remark = isinstance(statement, ast.Expr) and type(statement.value) is ast.Constant
            text = "" if is_remark else digest(" ".join(words).encode())
            statements.append(_Statement(text, uses, self._defined_by(statement)))
        return statements

    def _defined_by(self, node: ast.AST) -> set[str] | None:
        if isinstance(node, ast.FunctionDef):
            marks = [each for each in node.decorator_list if self._marks_kernel(each)]
            rest = (ast.unparse(each) for each in node.decorator_list if each not in marks)
            is_factory = sum(map(self._marks_kernel, ast.walk(node))) > len(marks)
            is_plain = not is_factory and all(each.startswith("triton.") for each in rest)
            return {node.name} if is_plain else None
        match node:
            case ast.stmt() if any(map(self._marks_kernel, ast.walk(node))):
                return None
            case ast.Name(name):
                return {name}
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "extend"))):
                return {name}
            case ast.Import(aliases) | ast.ImportFrom(names=aliases):
                return {each.asname or each.name.partition(".")[0] for each in aliases}
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
                parts: list[Any] = node.targets if isinstance(node, ast.Assign) else [node.target]
            case ast.Tuple(elements):
                parts = elements
            case ast.For() | ast.If():
                parts = [*node.body, *node.orelse, *filter(None, [getattr(node, "target", None)])]
            case _:
                return None
        defined: list[Any] = [self._defined_by(each) for each in parts]
        return None if None in defined else set().union(*defined)


def _reached(statements: list[_Statement], names: set[str]) -> set[int]:
    """The places of those that define these names, or names that those use in turn."""
    reached: set[int] = set()
    while names:
        found = {n for n, each in enumerate(statements) if names & (each.defines or set())}
        names = set().union(*(statements[n].uses for n in found - reached))
        reached |= found
    return reached
