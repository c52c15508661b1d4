"""Reading a setting that chooses something from a registry, with its arguments: `giou`, `focal(gamma=1.5)`."""

import ast
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

from detlab.models.registry import Registry
from detlab.utils.errors import DetlabError

MAX_TEXT = 500  # characters of one name with its arguments
CONSTANTS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}


class Choice(NamedTuple):
    name: str
    positional: list[Any]
    keywords: dict[str, Any]


def parse_choice(text: str, registry: Registry) -> Choice:
    """Read a name and its arguments, and spell the name as it is registered."""
    choice = parse_call(text, registry.kind, example="mine(gamma=1.5)")
    return choice._replace(name=registry.find(choice.name))


def parse_call(text: str, kind: str, example: str) -> Choice:
    """Read a name, which may have dots, and any arguments in parentheses. The text is parsed, never evaluated."""
    parts = len(text) <= MAX_TEXT and re.fullmatch(r"([\w.-]+)\s*(\(.*\))?", text.strip(), re.DOTALL)
    with suppress(SyntaxError, ValueError, TypeError, RecursionError):
        match parts and ast.parse(f"f{parts[2] or '()'}", mode="eval").body:
            case ast.Call(ast.Name(), values, keywords) if parts:
                named = {str(keyword.arg): _literal(keyword.value) for keyword in keywords}
                return Choice(parts[1].replace("-", "_"), [*map(_literal, values)], named)
    raise DetlabError(
        f"Cannot read the {kind} '{text.strip()[:80]}'. Write a name with plain values, such as {example}."
    )


def _literal(node: ast.expr) -> Any:
    if (text := ast.unparse(node)) in CONSTANTS:
        return CONSTANTS[text]
    return text if isinstance(node, ast.Name) else ast.literal_eval(node)
