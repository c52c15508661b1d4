"""A digest of the code behind a user's activation or block, as this process would run it.

It covers the instructions, and the functions, classes and values that they refer to, in any module of the user's. So
it follows a helper or a constant, but not comments, the file's place, or other plug-ins in the same file. Libraries
count by name. Instructions differ between minor versions of Python, and so do the digests.
"""

import dis
import functools
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from detlab.models.plugins import GROUP
from detlab.models.registry import Factory

LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
LIBRARIES = {"detlab", "torch", "numpy", *sys.stdlib_module_names} - {"__main__"}
MUTATORS = "append", "add", "extend", "update", "setdefault", "pop", "clear"
MEMBERS = FunctionType, staticmethod, classmethod, property


def is_shipped(factory: Factory) -> bool:
    return factory.__module__.startswith("detlab.") and "<locals>" not in getattr(factory, "__qualname__", "<locals>")


def code_digest(factory: Factory) -> str:
    return hashlib.sha256(repr(_Describer(factory).describe(factory)).encode()).hexdigest()[:16]


class _Describer:
    """Turns an object into plain values that are the same in every process."""

    def __init__(self, factory: Factory) -> None:
        modules = "__main__", factory.__module__, *(entry.module for entry in entry_points(group=GROUP))
        self.packages = {module.partition(".")[0] for module in modules}  # which are the user's even if installed
        self.seen: dict[int, object] = {}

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
            steps = dis.get_instructions(value)
            yield from ((step.opname, step.argval) for step in steps if step.opname != "NOP")
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            yield value.__name__
            if self._is_users(value.__module__):
                yield value.__bases__
                for name, member in sorted(vars(value).items()):
                    if isinstance(member, MEMBERS) or not name.startswith(("__", "_abc_", "_backward_cls")):
                        yield name, member
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, functools.partial):
            yield value.func, value.args, value.keywords
        elif hasattr(value, "__wrapped__") or inspect.ismethod(value):
            yield getattr(value, "__self__", None), getattr(value, "__wrapped__", None) or value.__func__
        elif isinstance(value, nn.Module) or self._is_users(type(value).__module__):
            state = getattr(value, "__dict__", {}).items()
            yield type(value), {name: item for name, item in state if "hook" not in name and name != "training"}
        else:  # TorchScript has `code`
            yield re.sub(r" at 0x\w+", "", str(getattr(value, "code", value)))

    def _function(self, function: FunctionType) -> Iterator[object]:
        code, values = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                values[name] = cell.cell_contents
        if not self._is_users(function.__globals__.get("__name__", "")):  # such as a decorator's wrapper
            wrapped = getattr(function, "__wrapped__", None)
            yield wrapped or (function.__name__, *filter(callable, values.values()))
            return
        yield code, function.__defaults__, function.__kwdefaults__
        steps = list(_instructions(code))
        names = dict.fromkeys(step.argval for step in steps if step.opcode in (*dis.hasname, *dis.hasfree))
        values |= {s.argval: sys.modules.get(s.argval) for s in steps if s.opname == "IMPORT_NAME"}
        values |= {s.argval: function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"}
        state = set(_written(steps, values))
        found = [value for name, value in values.items() if name not in state]
        for value in found:  # which grows by what is taken from the user's modules
            yield value
            if isinstance(value, ModuleType) and self._is_users(value.__name__):
                members = (vars(value)[name] for name in names if name in vars(value))
                found += [member for member in members if not any(member is other for other in found)]

    def _is_users(self, module: str) -> bool:
        package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
        return package not in LIBRARIES and (package in self.packages or not file.startswith(LIBRARY_FOLDERS))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from _instructions(step.argval) if isinstance(step.argval, CodeType) else [step]


def _written(steps: list[dis.Instruction], values: Mapping[str, object]) -> Iterator[str]:
    """Yield the outer variables that the code changes, such as counters and caches, whose values are no part of it."""
    for step, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        holder = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and isinstance(values.get(step.argval), list | dict | set)
        changed = second.argval in MUTATORS or third.opname in ("STORE_SUBSCR", "COPY")
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") or (holder and changed):
            yield step.argval
