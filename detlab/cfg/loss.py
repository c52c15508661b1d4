"""The settings of the losses."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from detlab.cfg.schema import Schema

Share = Annotated[float, Field(ge=0, le=1)]


class Loss(Schema):
    box_loss: str = "ciou"
    """`ciou`, `giou`, `diou`, `siou`, or a registered one."""
    class_loss: str = "bce"
    """`bce`, `focal`, `varifocal`, or a registered one. Each may have arguments, as in `focal(gamma=1.5)`."""
    whole_loss: str | None = None
    """A registered loss that replaces the head's, or adds to it."""
    box: NonNegativeFloat = 7.5
    """The gain of the box term, in an anchor-free head."""
    cls: NonNegativeFloat = 1.5
    """The gain of the class term, in an anchor-free head. YOLOv8 was published with 0.5."""
    dfl: NonNegativeFloat = 1.5
    """The gain of the distribution focal term, or of the L1 term in a head with one bin."""
    top_k: int = Field(default=10, ge=1, le=100)
    """The anchors that each box picks."""
    alpha: NonNegativeFloat = 0.5
    """The power of the class score in an anchor's alignment."""
    beta: PositiveFloat = 6.0
    """The power of the overlap in an anchor's alignment."""
    one_to_one_top_k: int = Field(default=7, ge=1, le=100)
    """The anchors that each box picks in an NMS-free branch, before it keeps the best."""
    one_to_many: tuple[Share, Share] = (0.8, 0.1)
    """The one-to-many branch's share of an end-to-end head's loss, at the start of the run and at its end."""
    anchor_box: NonNegativeFloat = 0.05
    """The gain of the box term, in an anchor-based head."""
    anchor_cls: NonNegativeFloat = 0.5
    """The gain of the class term, in an anchor-based head."""
    objectness: NonNegativeFloat = 1.0
    """The gain of the objectness term, in an anchor-based head."""

    def choices(self) -> list[str]:
        return [text for text in (self.box_loss, self.class_loss, self.whole_loss) if text is not None]
