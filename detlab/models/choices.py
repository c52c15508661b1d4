"""Reading a setting that chooses something from a registry, with its arguments: `giou`, `focal(gamma=1.5)`."""

import ast
from typing import Any, NamedTuple

from detlab.models.registry import Registry
from detlab.models.sites import CONSTANTS, MAX_TEXT
from detlab.utils.errors import DetlabError


class Choice(NamedTuple):
    name: str  # as it is registered
    positional: list[Any]
    keywords: dict[str, Any]


def parse_choice(text: str, registry: Registry) -> Choice:
    """Read a registered name and its arguments. The text is parsed, never evaluated."""
    name, bracket, rest = text.strip().partition("(")
    try:
        match len(text) <= MAX_TEXT and ast.parse(f"f({rest if bracket else ')'}", mode="eval").body:
            case ast.Call(ast.Name(), values, keywords):
                found = registry.find(name.strip().replace("-", "_"))
                return Choice(found, list(map(_plain, values)), {str(k.arg): _plain(k.value) for k in keywords})
    except (SyntaxError, ValueError, TypeError, RecursionError):
        pass
    raise DetlabError(
        f"Cannot read the {registry.kind} '{text[:80]}'. Write a name with plain values, such as mine(gamma=1.5)."
    )


def _plain(node: ast.expr) -> Any:
    return CONSTANTS.get(node.id, node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)
