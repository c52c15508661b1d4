"""A digest of the code behind a user's activation or block, as this process would run it.

It covers two things, since neither is enough alone. The source of the user's files holds what cannot be found from
an object, such as a module that is yet to be imported. The instructions and values hold what has no source, or was set
from elsewhere. Libraries count by name. Instructions differ between minor versions of Python, and so do the digests.
"""

import ast
import dis
import functools
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from detlab.models.plugin_sources import imported, mentioned, module_file, reached, statements
from detlab.models.plugins import GROUP
from detlab.models.registry import Factory

LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
LIBRARIES = {"detlab", "torch", "numpy", *sys.stdlib_module_names} - {"__main__"}
MUTATORS = "append", "add", "extend", "update", "setdefault", "pop", "clear"
MEMBERS = FunctionType, staticmethod, classmethod, property


def is_shipped(factory: Factory) -> bool:
    return factory.__module__.startswith("detlab.") and "<locals>" not in getattr(factory, "__qualname__", "<locals>")


def code_digest(factory: Factory) -> str:
    describer = _Describer(factory)
    return hashlib.sha256(repr((describer.describe(factory), describer.sources())).encode()).hexdigest()[:16]


class _Describer:
    """Turns an object into plain values that are the same in every process."""

    def __init__(self, factory: Factory) -> None:
        modules = "__main__", factory.__module__, *(entry.module for entry in entry_points(group=GROUP))
        self.packages = {module.partition(".")[0] for module in modules}  # which are the user's even if installed
        self.seen: dict[int, object] = {}
        self.defined: dict[str, set[str]] = {}  # the top-level names that were met in each of the user's modules
        self.imports: list[str] = []  # inside functions

    def sources(self) -> list[str]:
        """Return the source that `describe` led to: what is reached of the modules met, and all that they import."""
        texts, waiting, done = [], [*self.defined, *self.imports], {"__main__"}  # a script also holds the settings
        for name in waiting:
            if name in done or not self._is_users(name):
                continue
            done.add(name)
            waiting.append(parent := name.rpartition(".")[0])
            file = module_file(name)
            if body := statements(file, getattr(sys.modules.get(name), "__source__", None)):
                waiting += imported(body, name if file.endswith("__init__.py") else parent)
                kept = reached(body, self.defined[name]) if name in self.defined else body
                texts.append("".join(map(ast.dump, kept)))
        return sorted(texts)

    def _meet(self, module: str, qualified_name: str, names: Iterable[str] = ()) -> None:
        self.defined.setdefault(module, set()).update(qualified_name.split(".")[:1], names)

    def describe(self, value: Any) -> object:
        if isinstance(value, str | bytes | int | float | None):
            return value
        if isinstance(value, tuple | set | frozenset):
            items = [self.describe(item) for item in value]
            return items if isinstance(value, tuple) else sorted(items, key=repr)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, Tensor) or type(value).__module__ == "numpy":
            return value.tolist() if hasattr(value, "tolist") else str(value)
        if id(value) in self.seen:
            return list(self.seen).index(id(value))
        self.seen[id(value)] = value
        return [self.describe(part) for part in self._parts(value)]

    def _parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, list | Mapping):
            yield from value.items() if isinstance(value, Mapping) else value
        elif isinstance(value, CodeType):
            yield value.co_varnames, value.co_argcount, value.co_kwonlyargcount, value.co_exceptiontable
            for step in (step for step in dis.get_instructions(value) if step.opname != "NOP"):
                yield step.opname, value.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            yield value.__name__
            if self._is_users(value.__module__):
                self._meet(value.__module__, value.__qualname__)
                yield value.__bases__, type(value)
                for name, member in sorted(vars(value).items()):
                    if isinstance(member, MEMBERS) or not name.startswith(("__", "_abc_", "_backward_cls")):
                        yield name, member
        elif isinstance(value, property):
            yield value.fget, value.fset
        elif isinstance(value, functools.partial | functools.partialmethod | functools.cached_property):
            yield value.func, getattr(value, "args", ()), getattr(value, "keywords", ())
        elif hasattr(value, "__wrapped__") or inspect.ismethod(value):
            yield getattr(value, "__self__", None), getattr(value, "__wrapped__", None) or value.__func__
        elif isinstance(value, nn.Module) or self._is_users(type(value).__module__):
            state = getattr(value, "__dict__", {}).items()
            yield type(value), {name: item for name, item in state if "hook" not in name and name != "training"}
            yield [getattr(value, name, None) for name in getattr(value, "__slots__", ()) if not name.startswith("__")]
        else:  # TorchScript has `code`
            yield re.sub(r" at 0x\w+", "", str(getattr(value, "code", value)))

    def _function(self, function: FunctionType) -> Iterator[object]:
        code, values = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                values[name] = cell.cell_contents
        if not self._is_users(module := function.__globals__.get("__name__", "")):  # such as a decorator's wrapper
            wrapped = getattr(function, "__wrapped__", None)
            yield wrapped or (function.__name__, *filter(callable, values.values()))
            return
        yield code, function.__defaults__, function.__kwdefaults__, vars(function)
        steps = list(_instructions(code))
        names = dict.fromkeys(step.argval for step in steps if step.opcode in (*dis.hasname, *dis.hasfree))
        self._meet(module, code.co_qualname, names)
        for imported_name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
            self.imports += [f"{imported_name}.{name}" for name in names]
        values |= {s.argval: function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"}
        state = set(_written(steps, values))
        if state and module == "__main__":
            body = statements(function.__globals__.get("__file__", "")) or []  # a worker's copy has no co_filename
            state = state - set(code.co_freevars) if body else set()
            yield [ast.dump(statement) for statement in body if state & mentioned(statement)]
        found = [value for name, value in values.items() if name not in state]
        for value in found:  # which grows by what is taken from the user's modules
            yield value
            if isinstance(value, ModuleType) and self._is_users(value.__name__):
                self.imports.append(value.__name__)
                members = (vars(value)[name] for name in names if name in vars(value))
                found += [member for member in members if not any(member is other for other in found)]

    def _is_users(self, module: str) -> bool:
        if (package := module.partition(".")[0]) in LIBRARIES:
            return False
        return package in self.packages or not module_file(module).startswith(LIBRARY_FOLDERS)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from _instructions(step.argval) if isinstance(step.argval, CodeType) else [step]


def _written(steps: list[dis.Instruction], values: Mapping[str, object]) -> Iterator[str]:
    """Yield the outer variables that the code changes, such as counters and caches, which count by their source."""
    stores = {(step.positions or ())[::2] for step in steps if step.opname == "STORE_SUBSCR"}  # their lines and columns
    for step, second in pairwise(steps):
        holder = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and isinstance(values.get(step.argval), list | dict | set)
        changed = second.argval in MUTATORS or (step.positions or ())[::2] in stores
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") or (holder and changed):
            yield step.argval
