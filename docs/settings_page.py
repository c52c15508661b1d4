"""Write settings.md from the types of the settings: `python docs/settings_page.py`."""

import json
from pathlib import Path
from typing import Any

from detlab.cfg.settings import Settings
from detlab.cli.options import NAMES

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
<!-- Written by docs/settings_page.py. To change it, edit the settings in detlab/cfg and run that script. -->
# Settings

To change a setting of `train`, `ablate` or `swap`, give `--set key=value`, or put it in a YAML file for `--config`. In
Python, it is a keyword argument. Those that are shown with `--` are also options. The defaults below are the `fast`
recipe, and [training](training.md#changing-settings) says which source wins over which. A time is written as
`90s`, `10m` or `2h`, and a part of a run as `20%` or `3 epochs`.

```yaml
# settings.yaml
epochs: 15
optimizer: adamw
augment: {mixup: 0.1}
```

```sh
detlab train --data DATA --config settings.yaml --set loss.box=5
```
"""
TYPES = {"string": "text", "boolean": "`true` or `false`", "array": "list", "object": "mapping"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def values(schema: dict[str, Any]) -> str:
    """Say in words which values a JSON schema allows."""
    if "anyOf" in schema:
        return ", or ".join(values(choice) for choice in schema["anyOf"] if choice.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
    bounds = " and ".join(f"{sign} {schema[key]:g}" for key, sign in BOUNDS.items() if key in schema)
    return f"{schema.get('format') or TYPES.get(schema['type'], schema['type'])} {bounds}".strip()


def default(schema: dict[str, Any]) -> str:
    value = schema.get("default")
    if value is None:
        return "none" if "default" in schema else "required"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def section(title: str, properties: dict[str, Any], prefix: str = "") -> str:
    lines = [f"## {title}", "", "| Setting | Values | Default | Meaning |", "|---|---|---|---|"]
    for name, schema in properties.items():
        key = f"`{name}`, `--{name.replace('_', '-')}`" if prefix + name in NAMES else f"`{prefix}{name}`"
        lines.append(f"| {key} | {values(schema)} | {default(schema)} | {' '.join(schema['description'].split())} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    schema = Settings.model_json_schema()
    groups = {name: each["$ref"].rpartition("/")[2] for name, each in schema["properties"].items() if "$ref" in each}
    sections = [section("The run", {name: each for name, each in schema["properties"].items() if name not in groups})]
    sections += [section(title, schema["$defs"][title]["properties"], f"{name}.") for name, title in groups.items()]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
