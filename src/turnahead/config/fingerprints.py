"""A digest of a user's own code, so that results are redone when it changes, and only then.

It covers an object's source, its attributes, and whatever of the user's own that source names: helpers, constants and
closed-over values. Comments, layout and file names do not count. Neither does state that the code itself changes,
such as a counter or a cache. An object's `version` attribute stands for what cannot be seen here, such as a file.
"""

import ast
import inspect
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from turnahead.digests import digest

_CHANGING_METHODS = ("append", "extend", "add", "update", "setdefault", "pop", "clear", "insert", "remove")
_STATELESS_MODULES = ("typing", "logging", "_thread", "asyncio.locks")
"""Their objects do not change what a function returns."""
_PLAIN = (str, bytes, int, float, complex, bool, type(None), range, PurePath)


def compute_fingerprint(value: object) -> str:
    return digest(_ObjectWalker(_get_package_name(value)).describe_object([value, getattr(value, "version", None)]))[
        :12
    ]


def has_unreadable_state(value: object) -> bool:
    """Return whether `value` holds a library's object, such as a client, which the digest covers only by its type."""
    walk = _ObjectWalker(_get_package_name(value))
    walk.describe_object(value)
    return walk.has_unreadable_state


def _get_package_name(value: object) -> str:
    return str(getattr(value, "__module__", None) or "").partition(".")[0]


class _ObjectWalker:
    def __init__(self, package: str) -> None:
        self._package = package
        self._within: list[object] = []
        self.has_unreadable_state = False

    def describe_object(self, value: Any) -> object:
        if isinstance(value, _PLAIN):
            return repr(value)
        if any(value is outer for outer in self._within):
            return "itself"
        self._within.append(value)
        try:
            return self._describe_by_type(value)
        finally:
            self._within.pop()

    def _describe_by_type(self, thing: Any) -> object:
        if isinstance(thing, re.Pattern):
            return [repr(thing.pattern), thing.flags]
        if isinstance(thing, Mapping):
            return [[self.describe_object(key), self.describe_object(value)] for key, value in thing.items()]
        if isinstance(thing, Set):
            return sorted(digest(self.describe_object(item)) for item in thing)
        if isinstance(thing, list | tuple):
            return [self.describe_object(item) for item in thing]
        if isinstance(thing, partial):
            return self.describe_object([thing.func, thing.args, thing.keywords])
        if isinstance(thing, MethodType):
            return self.describe_object([thing.__func__, thing.__self__])
        if isinstance(thing, FunctionType | type | ModuleType) and not self._is_user_code(thing):
            return [thing.__name__, self.describe_object(getattr(thing, "__wrapped__", None))]
        if isinstance(thing, FunctionType):
            return self._describe_function(thing)
        if isinstance(thing, type | ModuleType):
            return self._describe_members(thing)
        return self._describe_instance(thing)

    def _describe_function(self, function: FunctionType) -> object:
        source, closure = _parse_source(function), inspect.getclosurevars(function)
        names = {name for code in _walk_code_objects(function.__code__) for name in code.co_names}
        named = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
        state = _list_mutated_names(source)
        values = {name: value for name, value in {**named, **closure.nonlocals}.items() if name not in state}
        # Where there is no source, as at a plain prompt, the compiled code stands for it.
        text = (
            ast.unparse(source)
            if source
            else [_describe_bytecode(code) for code in _walk_code_objects(function.__code__)]
        )
        return [text, self.describe_object([values, function.__defaults__, function.__kwdefaults__])]

    def _describe_members(self, owner: type | ModuleType) -> object:
        state = _list_class_mutations(owner) if isinstance(owner, type) else set()
        members = {
            name: _unwrap_member(member)
            for name, member in _list_declared_members(owner).items()
            if name not in state and (isinstance(member, FunctionType) or not name.startswith(("__", "_abc")))
        }
        return self.describe_object([members, getattr(owner, "__bases__", ())])

    def _describe_instance(self, thing: Any) -> object:
        kind = type(thing)
        if hasattr(thing, "__wrapped__"):
            return self.describe_object(thing.__wrapped__)
        if not (self._is_user_code(kind) or _get_package_name(kind) == "turnahead"):
            self.has_unreadable_state |= not _is_stateless(thing)
            return kind.__name__
        state = {name for base in kind.__mro__ if self._is_user_code(base) for name in _list_class_mutations(base)}
        slots = [name for base in kind.__mro__ for name, each in vars(base).items() if inspect.ismemberdescriptor(each)]
        values = {name: getattr(thing, name, None) for name in slots} | dict(getattr(thing, "__dict__", {}))
        return self.describe_object([kind, {name: value for name, value in values.items() if name not in state}])

    def _is_user_code(self, value: FunctionType | type | ModuleType) -> bool:
        """Anything but Python's, this kit's and other installed packages' code."""
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
        package = name.partition(".")[0]
        if package == "turnahead" or package in sys.builtin_module_names:
            return False
        if package == self._package:
            return True
        file = getattr(sys.modules.get(name), "__file__", None)
        libraries = (sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
        installed = file and ("site-packages" in file or any(Path(file).is_relative_to(each) for each in libraries))
        return not installed


def _is_stateless(value: object) -> bool:
    if inspect.isbuiltin(value):  # A bound one, such as a pattern's `search`, has its owner's state.
        return isinstance(value.__self__, ModuleType | type | None)
    return inspect.isdatadescriptor(value) or type(value).__module__ in _STATELESS_MODULES


def _list_declared_members(owner: type | ModuleType) -> dict[str, Any]:
    """Omit the annotation function that Python adds, whose source and closure are the whole class."""
    return {name: member for name, member in vars(owner).items() if not name.startswith("__annotate")}


def _unwrap_member(member: Any) -> Any:
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _parse_source(function: FunctionType) -> ast.AST | None:
    if function.__name__ != "<lambda>":  # The source of a lambda is the whole line that holds it.
        with suppress(OSError, SyntaxError):
            return ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    return None


def _walk_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code_objects(constant)


def _describe_bytecode(code: CodeType) -> list[object]:
    constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
    shown = [sorted(map(repr, each)) if isinstance(each, frozenset) else repr(each) for each in constants]
    return [code.co_code.hex(), code.co_names, shown]


def _list_mutated_names(source: ast.AST | None) -> set[str]:
    """Return the variables and attributes that this code assigns to, or changes in place."""
    changed: list[ast.expr] = []
    for node in ast.walk(source) if source else ():
        if (isinstance(node, ast.Attribute) and node.attr in _CHANGING_METHODS) or (
            isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        ):
            changed.append(node.value)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            changed.append(node)
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in changed}


def _list_class_mutations(kind: type) -> set[str]:
    methods = (
        member for name, member in _list_declared_members(kind).items() if name not in ("__init__", "__post_init__")
    )
    sources = (_parse_source(method) for method in methods if isinstance(method, FunctionType))
    return {name for source in sources for name in _list_mutated_attributes(source)}


def _list_mutated_attributes(source: ast.AST | None) -> set[str]:
    attributes = {node.attr for node in ast.walk(source) if isinstance(node, ast.Attribute)} if source else set()
    return _list_mutated_names(source) & attributes
