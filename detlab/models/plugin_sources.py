"""The source of users' modules, without comments, docstrings and layout. Nothing is imported to find or read it."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
INDIRECT = {"globals", "vars", "eval", "exec", "modules"}  # with these, code may use a name that it does not spell


def module_file(name: str) -> str:
    """Return the file that importing `name` has read or would read, or an empty string."""
    parts, folders, file = name.split("."), None, None
    for length in range(1, len(parts) + 1):
        if module := sys.modules.get(".".join(parts[:length])):
            file, folders = getattr(module, "__file__", None), getattr(module, "__path__", [])
        elif spec := PathFinder.find_spec(parts[length - 1], folders):
            file, folders = spec.origin, spec.submodule_search_locations or []
        else:
            return ""
    return file or ""


def statements(file: str, source: bytes | None = None) -> list[ast.stmt] | None:
    """Return a Python file's top-level statements, or None if there is no such source."""
    with suppress(OSError, SyntaxError, ValueError):
        tree = ast.parse(source or Path(file).read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, (ast.Module, *DEFINITIONS)) and ast.get_docstring(node) is not None:
                del node.body[0]
        return tree.body
    return None


def mentioned(statement: ast.AST) -> set[str]:
    """Return the names, attributes and strings in a statement."""
    found = (getattr(node, field, None) for node in ast.walk(statement) for field in ("id", "attr", "value"))
    return {text for text in found if isinstance(text, str)}


def reached(body: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """Leave out the definitions, constants and imports that neither `names` nor any other statement leads to."""
    kept: list[ast.stmt] = []
    while True:
        now = [each for each in body if not (bound := _bound(each)) or names & (bound | INDIRECT)]
        if now == kept:
            return kept
        kept, names = now, names.union(*map(mentioned, now))


def _bound(statement: ast.stmt) -> set[str]:
    """Return the names that a statement defines, if that is all that it does."""
    if isinstance(statement, DEFINITIONS):
        decorated = statement.decorator_list and "register_" not in ast.unparse(statement.decorator_list[0])
        return set() if decorated else {statement.name}  # a decorator may put it in a table
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names} - {"*"}
    if isinstance(statement, ast.Assign) and not any(isinstance(node, ast.Call) for node in ast.walk(statement)):
        names = {target.id for target in statement.targets if isinstance(target, ast.Name)}
        return names if len(names) == len(statement.targets) else set()
    return set()


def imported(body: Iterable[ast.stmt], package: str) -> Iterator[str]:
    """Yield all that may be a module that these statements import, at any depth."""
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and mentioned(node.func) & {"import_module", "__import__"}:
            yield from (each.value for each in node.args if isinstance(each, ast.Constant) and type(each.value) is str)
