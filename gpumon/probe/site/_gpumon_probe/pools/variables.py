"""The variables that the user's code can reach, and making a successor's match its worker's.

Each has a path from its module, and a record that is equal in two processes if its values are.
Functions, classes, their instances and small dicts are opened, so that their parts are variables.
"""

from __future__ import annotations

import collections
import itertools
import multiprocessing
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import Obstacle, memos, plain, user_code, uses
from .fingerprint import Fingerprints, Opaque, name_of, shared_ranges
from .user_code import MAINS, Namespace

Path = tuple[Any, ...]
Change = tuple[Path, str, Any]

_MAX_OPENED_KEYS = 32
_HOARDS = (list, dict, set, bytearray, bytes, str, tuple, collections.deque, *plain.MAPPINGS)
_UNREAD = frozenset((uses.STORE, uses.TEST))
_ADDING = _UNREAD | {uses.ADD}
_INERT_BASES = ("builtins.object", "abc.ABC", "typing.Generic")
_PROCESS = "current_process()"  # tasks keep things in its attributes
_METHODS = (types.FunctionType, classmethod, staticmethod)
_INTERNALS = (
    "_abc_impl",
    "_value2member_map_",
    "_member_map_",
    "__annotate__",
    "__annotate_func__",
)


class Differs(Exception):
    """Its argument names a variable that has changed, is read, and cannot be handed on."""


class Record(NamedTuple):
    form: str
    """"value", "opened", "alias", or "hoard" for one that is added to and never read."""
    content: Any
    identity: tuple[int, str]


class _Variable:
    def __init__(self, parent: _Variable | None, path: Path, holder: Any, names: list[str]) -> None:
        self.parent, self.path, self.holder, self.names = parent, path, holder, names
        self.value = _get(holder, path[-1])
        self.aliases: list[_Variable] = []
        self.is_librarys = False
        self.form = "hoard"
        self.content: Any = None

    @property
    def label(self) -> str:
        parts = [str(part) for part in self.path if not isinstance(part, int)]
        return "`" + ".".join(parts[1:] if parts[0] in MAINS else parts) + "`"

    def is_held_elsewhere(self) -> bool:
        """Whether anything but the variables that were found refers to its value."""
        known = 2 * (1 + len(self.aliases))  # each variable, and this record of it
        known += 1 + len(self.value) if self.content == "dict" else 0  # and those of its parts
        return not plain.is_frozen(self.value) and sys.getrefcount(self.value) - 1 > known


def _defaults(function: Any) -> dict[str, Any]:
    code, given = function.__code__, function.__defaults__ or ()
    return dict(zip(code.co_varnames[code.co_argcount - len(given) :], given))


def _entries(holder: Any) -> Any:
    return vars(holder) if isinstance(holder, type) else holder


def _get(holder: Any, key: Any) -> Any:
    if type(holder) is types.CellType:
        return holder.cell_contents
    if type(holder) is types.FunctionType:
        return _defaults(holder)[key]
    return _entries(holder)[key]


def _put(holder: Any, key: Any, value: Any) -> None:
    if type(holder) is types.CellType:
        holder.cell_contents = value
    elif type(holder) is types.FunctionType:
        holder.__defaults__ = tuple({**_defaults(holder), key: value}.values())
    elif isinstance(holder, type):
        setattr(holder, key, value)
    else:
        holder[key] = value


def _is_code(value: Any) -> bool:
    kind = type(value)
    is_wrapped = callable(value) and "__wrapped__" in getattr(value, "__dict__", ())
    return kind is types.FunctionType or issubclass(kind, type) or is_wrapped


def _spell(code: types.CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _spell(each)
        else:
            yield sorted(map(repr, each)) if isinstance(each, frozenset) else repr(each)


class VariableSurvey:
    """This process's variables, as they are now."""

    def __init__(self) -> None:
        shared_ranges.cache_clear()
        self.fingerprints = Fingerprints()
        self._uses = dict(user_code.task_uses)
        self._variables: dict[Path, _Variable] = {}
        self._by_id: dict[int, _Variable] = {}
        self._library_classes: list[_Variable] = []
        self._unread: list[_Variable] = []
        self._modules = user_code.namespaces()
        self._holders: dict[Path, Any] = {(name,): own for name, own in self._modules.items()}
        self._holders[_PROCESS,] = vars(multiprocessing.current_process())
        users = sorted(name for name, own in self._modules.items() if user_code.is_users(own))
        while self._visit_modules(users) or self._read_values() or self._read_memos():
            pass  # each may find more code, which mentions more variables

    def records(self) -> dict[Path, Record]:
        return {
            path: Record(each.form, each.content, (id(each.value), name_of(type(each.value))))
            for path, each in self._variables.items()
        }

    def library_names(self) -> list[Path]:
        """The module and name of each variable that was found in a library."""
        paths = [path for path in self._variables if len(path) == 2 and path[0] in self._modules]
        return [path for path in paths if not user_code.is_users(self._modules[path[0]])]

    def _visit_modules(self, users: list[str]) -> bool:
        count, libraries = len(self._variables), {key[1:] for key in self._uses if key[0] == "'"}
        for module in users:
            own = self._modules[module]
            libraries.update(user_code.library_modules(own, self._uses))
            has_importers = module not in MAINS or any(map(self.mentions, (*MAINS, "modules")))
            for name in sorted(key for key in own if key[:2] != "__" or key[-2:] != "__"):
                names = [name, uses.EVERY_GLOBAL, f"'{name}", f".{name}"][: 3 + has_importers]
                if self._uses_of(names) or _is_code(own[name]):
                    self._visit(None, (module, name), own, names)
        for module in sorted(libraries.intersection(self._modules).difference(users)):
            self._visit_library(module, self._modules[module])
        self._visit_library(_PROCESS, self._holders[_PROCESS,])
        for variable in self._library_classes:
            self._visit_patches(variable.path, variable.value)
        return len(self._variables) > count

    def _visit_library(self, module: str, own: Namespace) -> None:
        """What the user's code puts there, as in ``sys.seen = []``, or may alter in place."""
        mentioned = [key for key in own if f".{key}" in self._uses or f"'{key}" in self._uses]
        for name in sorted(mentioned):
            if name[:2] == "__" or own[name] is sys.modules or own[name] is sys.path:
                continue  # the handover sees to these
            names = [f".{name}", f"'{name}", name][: 2 + (module == "builtins")]
            is_set = uses.STORE in self._uses_of(names) or f"'{name}" in self._uses
            if is_set or isinstance(own[name], (list, dict, set, type)):
                self._visit(None, (module, name), own, names)
                is_read = not is_set or self._uses_of(names) <= {uses.STORE}
                self._variables[module, name].is_librarys = is_read

    def _visit_patches(self, path: Path, kind: type) -> None:
        """What the user's code may have set on a library's class."""
        self._holders[path] = kind
        for name, value in vars(kind).items():
            is_simple = type(value) is types.FunctionType or plain.is_frozen(value)
            if is_simple and uses.STORE in self._uses_of([f".{name}"]):
                self._visit(None, (*path, name), kind, [])

    def _visit(self, parent: _Variable | None, path: Path, holder: Any, names: list[str]) -> None:
        if path in self._variables:
            return
        self._variables[path] = variable = _Variable(parent, path, holder, names)
        value = variable.value
        if not plain.is_frozen(value):
            first = self._by_id.setdefault(id(value), variable)
            if first is not variable:
                first.aliases.append(variable)
                variable.form, variable.content = "alias", first.path
                return
        if type(value) is types.FunctionType and user_code.is_users(value.__globals__):
            self._open_function(variable, value)
        elif isinstance(value, type) and user_code.is_users_class(value):
            self._open(variable, value, name_of(value), [*value.__bases__])
        elif isinstance(value, type):
            variable.form, variable.content = "opened", name_of(value)
            self._library_classes.append(variable)
        elif _has_only_attributes(type(value)):
            self._open(variable, vars(value), name_of(type(value)), [type(value)])
            variable.names += _own_names(type(value))
        else:
            self._unread.append(variable)

    def _open_function(self, variable: _Variable, function: Any) -> None:
        code, path = function.__code__, variable.path
        uses.note(self._uses, code)
        self._open(variable, vars(function), list(_spell(code)), [])
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            first = self._by_id.setdefault(id(cell), variable)  # closures share their cells
            if first is variable and "empty" not in repr(cell):
                self._visit(None, (*path, 0, name), cell, [name])
        keywords = function.__kwdefaults__ or {}
        for holder, names in ((function, list(_defaults(function))), (keywords, keywords)):
            for name in names:
                self._visit(None, (*path, 1, name), holder, [f"{code.co_name}:{name}"])

    def _open(self, variable: _Variable, holder: Any, content: Any, code: list[Any]) -> None:
        variable.form, variable.content = "opened", content
        self._holders[variable.path] = holder
        self._visit_code(variable, code)
        for name, kind in [(name, type(each)) for name, each in _entries(holder).items()]:
            if name not in _INTERNALS and (name[-2:] != "__" or kind in _METHODS):
                names = [f"'{name}"] if content == "dict" else [f"'{name}", f".{name}"]
                self._visit(variable, (*variable.path, name), holder, names)

    def _visit_code(self, variable: _Variable, code: list[Any]) -> None:
        for place, each in enumerate(code):
            if id(each) not in self._by_id:
                self._visit(None, (*variable.path, 2, place), code, [])

    def _read_values(self) -> bool:
        """Each that is not a hoard. More code may yet show that one of those is read after all."""
        tables = [each for each in self._unread if self._is_table(each.value)]
        due = tables or [each for each in self._unread if not self._is_hoard(each)]
        self._unread = list(itertools.filterfalse(set(due).__contains__, self._unread))
        for variable in due:
            if tables:
                self._open(variable, variable.value, "dict", [])
                continue
            if type(variable.value) is memos.Memo:
                self.fingerprints.unaltered.add(
                    id(variable.value)
                )  # until all its callers are known
            self._read(variable)
        return bool(due)

    def _read(self, variable: _Variable) -> None:
        try:
            variable.form, variable.content = "value", self.fingerprints.of(variable.value)
        except Opaque as error:
            raise Obstacle(f"its tasks can reach {variable.label}, which {error}") from None
        self._visit_code(variable, self.fingerprints.code)

    def _read_memos(self) -> bool:
        """Again, with its results, each memo whose callers may have altered those."""
        trusted = [self._by_id[each] for each in self.fingerprints.unaltered]
        due = [each for each in trusted if not self._is_unaltered(each)]
        for variable in sorted(due, key=lambda each: repr(each.path)):
            self.fingerprints.unaltered.remove(id(variable.value))
            self._read(variable)
        return bool(due)

    def _is_unaltered(self, memo: _Variable) -> bool:
        names = [name for each in (memo, *memo.aliases) for name in each.names]
        spelled = [name for name in names if re.fullmatch(r"\.?\w+", name)]
        used = self._uses_of([f"{name}(k)" for name in spelled])
        is_unseen = self._uses_of([name for name in names if name not in spelled])
        if is_unseen or memo.is_held_elsewhere():
            return False
        return all(memos.is_unaltered(each, used) for each in memos.results(memo.value))

    def _is_table(self, value: Any) -> bool:
        """Whether it is a dict whose keys the code spells out."""
        is_small = type(value) is dict and 0 < len(value) <= _MAX_OPENED_KEYS
        return is_small and all(type(key) is str and f"'{key}" in self._uses for key in value)

    def mentions(self, name: str) -> bool:
        return bool(self._uses_of([name, f"'{name}", f".{name}"]))

    def _uses_of(self, names: list[str]) -> set[str]:
        return {use for name in names for use in self._uses.get(name, ())}

    def _is_hoard(self, variable: _Variable) -> bool:
        kind = type(variable.value)
        used = {use for each in (variable, *variable.aliases) for use in self._uses_of(each.names)}
        allowed = _ADDING if kind in _HOARDS else _UNREAD
        if kind in plain.MAPPINGS or (kind is list and uses.ADD not in used):
            allowed |= {uses.SET_ITEM}
        if kind is collections.defaultdict:
            allowed |= {uses.ADD_WITHIN}
        if not used or not used <= allowed or callable(variable.value):
            return False
        return self._is_private(variable) and not variable.is_held_elsewhere()

    def _is_private(self, variable: _Variable, depth: int = 0) -> bool:
        """Whether code can get at it only by name, and not by way of the whole of its holder."""
        for each in (variable, *variable.aliases):
            if each.is_librarys or depth > 8:
                return False
            if each.parent and not _is_code(each.parent.value):
                is_table = each.parent.content == "dict"
                parts = {uses.ITEM, uses.SET_ITEM} if is_table else {uses.ATTRIBUTE}
                names = [name for one in (each.parent, *each.parent.aliases) for name in one.names]
                if not self._uses_of(names) <= _ADDING | parts:
                    return False
                if not self._is_private(each.parent, depth + 1):
                    return False
        return True

    def changes_from(self, theirs: dict[Path, Record]) -> list[Change]:
        """What would make the variables of these records as good as this process's."""
        ours, budget = self.records(), plain.Budget()
        changes: list[Change] = []
        aliases: list[Change] = []
        replaced: set[Path] = set()
        by_need = sorted(self._variables.items(), key=lambda each: each[1].form == "hoard")
        for path, variable in by_need:
            record, other = ours[path], theirs.get(path)
            if any(path[:length] in replaced for length in range(2, len(path))):
                continue
            is_equal = other is not None and record[:2] == other[:2]
            if record.form == "alias":
                if not is_equal or record.content in replaced:
                    aliases.append((path, "alias", record.content))
            elif record.form == "hoard" or not is_equal:
                is_same_object = other is not None and record.identity == other.identity
                changes.append(self._change(variable, is_same_object, budget))
                replaced.add(path)
        for path in theirs.keys() - ours.keys():
            is_inside = any(path[:length] in replaced for length in range(2, len(path)))
            holder = self._holders.get(path[:-1])
            if not is_inside and holder is not None and path[-1] not in _entries(holder):
                changes.append((path, "delete", None))
        return changes + aliases

    def _change(self, variable: _Variable, is_same_object: bool, budget: plain.Budget) -> Change:
        path = variable.path
        if is_same_object and plain.can_refill(variable.value) and budget.allows(variable.value):
            return path, "refill", plain.contents(variable.value)
        if not variable.is_held_elsewhere() and budget.allows(variable.value):
            return path, "set", plain.portable(variable.value)
        if variable.form == "hoard":
            kind = type(variable.value)
            return path, "reset", (name_of(kind), kind() if kind in _HOARDS else ())
        raise Differs(variable.label)

    def apply(self, changes: list[Change]) -> None:
        now = {path: each.value for path, each in self._variables.items()}
        for path, action, value in changes:
            known = self._variables.get(path)
            holder = known.holder if known else self._holders[path[:-1]]
            if action == "refill":
                plain.refill(now[path], value)
            elif action == "delete":
                delattr(holder, path[-1]) if isinstance(holder, type) else holder.pop(path[-1])
            elif action == "set":
                now[path] = value
            elif action == "alias":
                now[path] = now[value]
            elif not known or name_of(type(known.value)) != value[0]:  # a hoard that it lacks
                now[path] = value[1]
            if action != "delete" and (not known or now[path] is not known.value):
                _put(holder, path[-1], now[path])


def _own_names(kind: type) -> list[str]:
    """What an instance's methods call it."""
    members = [each for base in kind.__mro__ for each in vars(base).values()]
    codes = [each.__code__ for each in members if type(each) is types.FunctionType]
    return [f"{code.co_name}:{code.co_varnames[0]}" for code in codes if code.co_argcount]


def _has_only_attributes(kind: type) -> bool:
    if kind is types.SimpleNamespace or name_of(kind) in ("_thread._local", "argparse.Namespace"):
        return True
    own = [each for each in kind.__mro__ if name_of(each) not in _INERT_BASES]
    return bool(own) and all(
        user_code.is_users_class(each) and "__slots__" not in vars(each) for each in own
    )
