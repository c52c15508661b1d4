"""The settings of the losses."""

from pydantic import Field, NonNegativeFloat, PositiveFloat

from detlab.cfg.schema import Schema


class Loss(Schema):
    box: NonNegativeFloat = 7.5
    """The gain of the CIoU term."""
    cls: NonNegativeFloat = 0.5
    """The gain of the class term."""
    dfl: NonNegativeFloat = 1.5
    """The gain of the distribution focal term."""
    top_k: int = Field(10, ge=1, le=100)
    """The anchors that each box picks."""
    alpha: NonNegativeFloat = 0.5
    """The power of the class score in an anchor's alignment."""
    beta: PositiveFloat = 6.0
    """The power of the overlap in an anchor's alignment."""
