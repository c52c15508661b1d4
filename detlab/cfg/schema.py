"""The base of everything that users write as YAML: frozen, typed, and strict about unknown keys."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from detlab.utils.errors import DetlabError, suggest


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, content: Any, source: str = "") -> Self:
        """Validate `content`. A fault becomes one message that starts with `source` and the key."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            faults = error.errors()
            fault = next((fault for fault in faults if fault["type"] != "literal_error"), faults[0])
            key = ".".join(str(part) for part in fault["loc"] if _is_key(part))
            if fault["type"] == "missing":
                message = f"'{key}' is missing."
            elif fault["type"] == "value_error":
                message = f"{key}: {fault['ctx']['error']}" if key else str(fault["ctx"]["error"])
            else:
                message = f"{key or 'the content'} is {repr(fault['input'])[:80]}. {fault['msg']}."
            raise DetlabError(f"{source}: {message}" if source else message) from error

    @classmethod
    def dotted_keys(cls) -> Iterator[str]:
        for name, field in cls.model_fields.items():
            yield name
            if isinstance(field.default, Schema):
                yield from (f"{name}.{key}" for key in field.default.dotted_keys())

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, content: Any) -> Any:
        if isinstance(content, dict) and cls.model_config["extra"] == "forbid":
            for key in content:
                if key not in cls.model_fields:
                    nested = [known for known in cls.dotted_keys() if known.endswith(f".{key}")]
                    advice = f"Did you mean '{nested[0]}'?" if nested else suggest(key, cls.dotted_keys(), most=12)
                    raise ValueError(f"unknown key '{key}'. {advice}")
        return content


def _is_key(part: int | str) -> bool:
    """Whether a step of an error's location is the user's, and not pydantic's name for a member of a union."""
    return isinstance(part, int) or (part.isidentifier() and part not in ("int", "float", "str", "bool", "path"))
