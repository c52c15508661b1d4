"""The block registry, and what the builder knows of a block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeVar

from pydantic import Field
from torch import nn

from detlab.models.registry import Factory, Registry

BLOCKS = Registry("block")
Registered = TypeVar("Registered", bound=Factory)

Channels = Annotated[int, Field(ge=1, le=65_536)]
Repeats = Annotated[int, Field(ge=1, le=256)]
Count = Annotated[int, Field(ge=0, le=256)]
Padding = Annotated[int, Field(ge=0, le=63)]
Kernel = Annotated[int, Field(ge=1, le=63)]
Kernels = Kernel | tuple[Kernel, Kernel]  # a pair is the height and the width
Stride = Annotated[int, Field(ge=1, le=64)]
Ratio = Annotated[float, Field(gt=0, le=16)]


@dataclass(frozen=True)
class Feature:
    """The channels and stride of a layer's output, which are known without a forward pass."""

    channels: int
    stride: float
    source: str  # the layer, for messages
    levels: tuple["Feature", ...] = ()  # of a backbone that gives several maps; the fields above are the last one's


def register_block(name: str) -> Callable[[Registered], Registered]:
    """Make an `nn.Module` class, or a function that returns a module, available to model files as `block: name`.

    The builder supplies the parameters that the constructor names: `channels` (of its one input) or `inputs` (a
    `Feature` for each of several, which `forward` then gets as a list), `classes`, and `activation`, the factory to
    call with a channel count at each site. The file sets the rest, and three of those have a meaning:

    - `out` is the output's channel count, and follows the scale's width. Without it, channels are unchanged.
    - `repeats` follows the scale's depth. A block without it is stacked that many times.
    - `stride` multiplies the input's stride.

    A block with another rule sets the attribute `output` to its own `(channels, stride factor)`, or to a list of
    those if it gives a list of maps. `side_multiple` is a number of cells that its input's sides must be multiples of.
    """
    BLOCKS.check_names(name)

    def register(block: Registered) -> Registered:
        BLOCKS.add(block, name)
        return block

    return register


def fallback_block(name: str) -> Callable[[Registered], Registered]:
    """Register a shipped block whose name a plug-in may take, since stored models may use a plug-in of that name."""

    def register(block: Registered) -> Registered:
        BLOCKS.fallbacks[name] = block
        return block

    return register


class Fusable(nn.Module):
    """A module that can be rewritten for inference. `Detector.fused` finds every one."""

    def fuse(self) -> None:
        """Change the module in place, keeping what it computes in evaluation mode."""
