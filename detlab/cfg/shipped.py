"""The YAML files that come with detlab."""

from pathlib import Path


def shipped(kind: str) -> dict[str, Path]:
    """Return the shipped files of a kind, such as `models` or `recipes`, by name."""
    return {path.stem: path for path in sorted((Path(__file__).parent / kind).glob("*.yaml"))}
