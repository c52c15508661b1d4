"""Amounts that users write with a unit: `90s`, `20%`, `3 epochs`."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

NUMBER = r"\s*(\d+\.?\d*|\.\d+)\s*"
SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def seconds(duration: str) -> float:
    parts = re.fullmatch(rf"{NUMBER}(s|m|min|h|d)\s*", duration)
    if not parts or not float(parts[1]):
        raise ValueError(f"'{duration}' is not a length of time. Give it a unit, as in 90s, 10m or 2h.")
    return float(parts[1]) * SECONDS[parts[2]]


def share(span: str, epochs: float) -> float:
    """Return the part of a run of `epochs` that a span covers, from 0 to 1."""
    parts = re.fullmatch(rf"{NUMBER}(%|epochs?)\s*", "0%" if span == "0" else span)
    if not parts or (parts[2] == "%" and float(parts[1]) > 100):
        raise ValueError(f"'{span}' is not a part of a run. Give it a unit, as in 5% or '3 epochs'.")
    return min(float(parts[1]) / (100 if parts[2] == "%" else epochs), 1)


def _duration(text: str) -> str:
    seconds(text)
    return text


def _span(text: str) -> str:
    share(text, epochs=1)
    return text


Duration = Annotated[str, BeforeValidator(str), AfterValidator(_duration)]
Span = Annotated[str, BeforeValidator(str), AfterValidator(_span)]
