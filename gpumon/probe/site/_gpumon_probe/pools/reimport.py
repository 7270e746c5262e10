"""Whether one of the user's modules can be imported once more, with nothing outside noticing.

What an import does inside its process is no matter here, since the handover compares that.
"""

from __future__ import annotations

import ast
import builtins
import os
import time
from collections.abc import Iterable

from . import Obstacle, user_code
from .user_code import Namespace

_LOUD_BUILTINS = ("print", "open", "input", "exec", "eval", "exit", "quit", "breakpoint", "next")
_LOUD_LIBRARIES = (
    *("os", "subprocess", "shutil", "tempfile", "socket", "sqlite3", "urllib", "http", "requests"),
    *("multiprocessing", "sys.std", "time.sleep", "io.open", "logging.FileHandler"),
)
# Calls that are made for their effect, which is on their own process alone.
_SETTERS = (
    *("os.environ.", "os.getenv", "os.getpid", "os.getcwd", "os.cpu_count", "os.sysconf"),
    *("os.path.", "sys.path.", "warnings.filterwarnings", "warnings.simplefilter", "numpy.set"),
    *("random.seed", "numpy.random.seed", "torch.manual_seed", "torch.set_", "matplotlib.use"),
)
_QUIET_METHODS = (
    *("append", "extend", "add", "update", "setdefault", "get", "items", "keys", "values", "copy"),
    *("split", "join", "strip", "format", "encode", "lower", "upper", "resolve", "__init__"),
    *("reshape", "astype", "sum", "setter"),
)


def check(namespace: Namespace, began_s: float) -> None:
    """Its file must be as it was when the worker began. An installed module is taken on trust."""
    path = namespace.get("__file__") or ""
    if user_code.is_installed(path):
        return
    name = os.path.join(*path.split(os.sep)[-2 if path.endswith("__init__.py") else -1 :])
    began = time.time() - time.monotonic() + began_s
    try:
        if os.stat(path).st_mtime > began:
            raise Obstacle(f"{name} has changed since the worker began")
        with open(path, "rb") as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        raise Obstacle(f"{name} can no longer be read") from None
    if loud := _Module(tree, namespace["__name__"]).first_loud(tree.body):
        raise Obstacle(f"a new worker would run line {loud.lineno} of {name} again")


class _Module:
    def __init__(self, tree: ast.Module, own_package: str) -> None:
        self._imported: dict[str, str] = {}
        self._defined: dict[str, list[ast.stmt]] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for each in node.names:
                    top = each.name.partition(".")[0]
                    self._imported[each.asname or top] = each.name if each.asname else top
            elif isinstance(node, ast.ImportFrom):
                for each in node.names:
                    source = own_package if node.level else node.module
                    self._imported[each.asname or each.name] = f"{source}.{each.name}"
            elif isinstance(node, ast.FunctionDef):
                self._defined[node.name] = node.body
            elif isinstance(node, ast.ClassDef):
                methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
                special = [each.body for each in methods if each.name.endswith(("init__", "new__"))]
                self._defined[node.name] = [line for body in special for line in body]

    def first_loud(self, nodes: Iterable[ast.AST]) -> ast.expr | None:
        for node in nodes:
            parts = list(ast.iter_child_nodes(node))
            calls: list[ast.expr] = getattr(node, "decorator_list", [])
            if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
                parts = [*node.orelse]
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
                parts = [node.args, *calls]
            elif isinstance(node, ast.Call):
                calls = [node.func]
            elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                parts = [call.func, *call.args, *call.keywords]
                if not self._is_quiet(call.func, is_for_effect=True):
                    return call
            loud = next((each for each in calls if not self._is_quiet(each)), None)
            if loud := loud or self.first_loud(parts):
                return loud
        return None

    def _is_quiet(self, callee: ast.expr, is_for_effect: bool = False) -> bool:
        if isinstance(callee, ast.Call):  # a decorator with arguments
            return self._is_quiet(callee.func)
        first, dot, rest = ast.unparse(callee).partition(".")
        if first in self._defined and not dot:
            body, self._defined[first] = self._defined[first], []  # it may call itself
            is_quiet = not self.first_loud(body)
            self._defined[first] = body
            return is_quiet
        if first in self._imported:
            whole = self._imported[first] + dot + rest
            if whole.startswith(_SETTERS):
                return True
            return not (is_for_effect or whole.startswith(_LOUD_LIBRARIES) or _is_users(whole))
        if dot:
            return rest.rpartition(".")[2] in _QUIET_METHODS
        return hasattr(builtins, first) and first not in _LOUD_BUILTINS


def _is_users(dotted: str) -> bool:
    own = user_code.loaded().get(dotted.partition(".")[0], {})
    is_namespace_package = "__path__" in own and not own.get("__file__")
    return is_namespace_package or user_code.is_users(own)
