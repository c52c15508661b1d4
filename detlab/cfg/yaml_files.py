"""The one place where YAML is read and written."""

import re
from pathlib import Path
from typing import Any

import yaml

from detlab.utils.errors import DetlabError
from detlab.utils.files import read_bytes, write_bytes

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with every alias written out


class _Loader(yaml.SafeLoader):
    """Plain data only, with numbers as in YAML 1.2: `1e-3` is one, `12:00:00` is text, and `010` is ten."""

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None, _Loader, _Dumper
)


def read_yaml(path: Path, *, as_text: bool = False) -> dict[Any, Any]:
    """Read the mapping in a YAML file. With `as_text` every scalar stays as it was typed: `no`, `010`, `1.10`."""
    content = parse_yaml(read_bytes(path, limit=MAX_BYTES), str(path), as_text=as_text)
    if not isinstance(content, dict):
        found = "nothing" if content is None else "a list" if isinstance(content, list) else "plain text"
        raise DetlabError(f"{path}: expected lines of `key: value`, but found {found}.")
    return content


def parse_yaml(content: str | bytes, source: str, *, as_text: bool = False) -> Any:
    """Parse a YAML document. Error messages start with `source`."""
    try:
        loader = (yaml.BaseLoader if as_text else _Loader)(content)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root, source)
        return loader.construct_document(root)
    except RecursionError:
        raise DetlabError(f"{source}: nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if r"'\t'" in str(error.problem) else ""
        raise DetlabError(f"{source}{line}: not valid YAML: {error.problem}.{advice}") from error
    except yaml.YAMLError as error:
        raise DetlabError(f"{source}: not a YAML text file. Save it as UTF-8.") from error
    except ValueError as error:
        raise DetlabError(f"{source}: not valid YAML: {error}.") from error


def write_yaml(path: Path, content: dict[str, Any]) -> None:
    text = yaml.dump(content, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
    write_bytes(path, text.encode())


def _check_nodes(root: yaml.Node, source: str) -> None:
    """Refuse alias bombs, deep nesting, and keys given twice, of which PyYAML would silently keep the last."""
    waiting, values = [(root, 1)], 1
    while waiting:
        node, depth = waiting.pop()
        if isinstance(node, yaml.ScalarNode):
            continue
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            keys: set[str] = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in keys:
                    raise DetlabError(f"{source}, line {key.start_mark.line + 1}: '{key.value}' is given twice.")
                keys.add(key.value)
        values += len(children)
        if depth > MAX_DEPTH:
            raise DetlabError(f"{source}: nested deeper than the limit of {MAX_DEPTH} levels.")
        if values > MAX_VALUES:
            raise DetlabError(f"{source}: expands to more than the limit of {MAX_VALUES:,} values.")
        waiting += [(child, depth + 1) for child in children]
