"""The network that a spec describes."""

import copy
import math
from fnmatch import fnmatchcase
from typing import Any, Literal, Self, cast

from torch import Tensor, nn

from detlab.models.activations import ACTIVATIONS
from detlab.models.assembly import blaming, build_layers, check_shapes
from detlab.models.blocks.registry import BLOCKS, Fusable
from detlab.models.code_digests import is_shipped
from detlab.models.heads.base import Head
from detlab.models.registry import Factory
from detlab.models.sites import Site
from detlab.models.spec import IMAGE, REGIONS, ModelSpec
from detlab.utils.errors import DetlabError, suggest
from detlab.utils.seeding import torch_seeded

LUMA = 0.299, 0.587, 0.114  # the shares of red, green and blue in grey, by ITU-R BT.601 as in OpenCV


class Detector(nn.Module):
    """Takes RGB images [B, 3, H, W] in 0..1, with sides that are multiples of `stride`. A grey model converts them.

    Each initial weight depends on the seed and its own name alone, so the choice of activation shifts none.
    """

    def __init__(self, spec: ModelSpec, seed: int = 0) -> None:
        super().__init__()
        self.spec = spec
        # These are known once it has been trained.
        self.class_names: tuple[str, ...] | None = None
        self.imgsz: int | None = None
        self.trained_on: bytes | None = None  # for each training image, 4 bytes of its file's digest, 4 of its boxes'
        self.pixel_range: tuple[float, float] | Literal["full"] | None = None  # see `data.pixel_range`
        self.tile: int | None = None  # the side of the crops that it was trained on, in the images' own pixels
        self.confidence: float | None = None  # the threshold with the best F1 on its validation images

        self.model, self.features = build_layers(spec, seed)
        sides = zip(self.features, (getattr(module, "side_multiple", 1) for module in self.model), strict=True)
        self.stride = math.lcm(*(math.ceil(feature.stride) * multiple for feature, multiple in sides))
        self._read_later = {source for layer in spec.layers for source in layer.inputs if source != layer.index - 1}
        self._initialise(seed)
        check_shapes(spec, self.model, self.features, self.stride)
        self._fill_sites(seed)
        # The layers before the head that start from trained weights, and under the activations that those know.
        changed = {int(name.split(".")[1]) for name, site in self.sites().items() if site.activation != site.native}
        self.pretrained_layers = spec.downloaded_layers - changed
        self.pretrained_box_branches: set[str] = set()  # the same, by their names in the head

    def forward(self, images: Tensor) -> Any:
        if self.spec.channels == 1 and images.shape[1] == 3:
            red, green, blue = (share * plane for share, plane in zip(LUMA, images.split(1, dim=1), strict=True))
            images = red + green + blue
        outputs = {IMAGE: images}
        for layer, module in zip(self.spec.layers, self.model, strict=True):
            inputs = [outputs[source] for source in layer.inputs]
            if layer.index - 1 not in self._read_later:
                del outputs[layer.index - 1]
            outputs[layer.index] = output = module(inputs if layer.takes_list else inputs[0])
        return output

    def decode(self, predictions: Any) -> tuple[Tensor, Tensor]:
        """Return dense boxes [B, A, 4] as xyxy pixels and scores [B, A, C], in fp32, before any NMS."""
        return self.head.decode(predictions)

    @property
    def head(self) -> Head:
        return cast(Head, self.model[-1])

    def pretrained_modules(self) -> list[nn.Module]:
        return [module for layer in self.pretrained_layers for module in self.model[layer].modules()]

    def sites(self) -> dict[str, Site]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Site)}

    def site_activations(self) -> dict[str, str]:
        return {name: str(site.activation) for name, site in self.sites().items()}

    def changes_activations_of(self, source: "Detector") -> bool:
        before = source.site_activations()
        return any(before.get(site, name) != name for site, name in self.site_activations().items())

    def plugins(self) -> dict[str, Factory]:
        """Return the users' activations and blocks that it is built from, by their kind and name."""
        used = [(ACTIVATIONS, site.activation.name) for site in self.sites().values()]
        used += [(BLOCKS, layer.block) for layer in self.spec.layers]
        return {f"{each.kind} '{name}'": each[name] for each, name in used if not is_shipped(each[name])}

    def select(self, target: str, names: list[str]) -> list[str]:
        """Keep those `names` of sites, parameters or modules that lie in a region, a named layer or a pattern."""
        layers = [layer for layer in self.spec.layers if target in (layer.region, layer.name)]
        patterns = [f"model.{layer.index}" for layer in layers] or [target]
        found = [name for name in names if any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)]
        if layers and not found:
            raise DetlabError(f"In {self.spec.source}, '{target}' has no activation or weight that this could change.")
        if not found:
            known = [*REGIONS, *(layer.name for layer in self.spec.layers if layer.name)]
            raise DetlabError(
                f"'{target}' matches nothing in {self.spec.source}. {suggest(target, known)} "
                "Patterns such as model.22.* also work; `detlab model` lists the layers and sites."
            )
        return found

    def fused(self, head: bool = True) -> Self:
        """Return a copy for inference, with each BatchNorm folded into its convolution.

        Without `head`, the head's layers are fused, but it still gives all that it gives in training.
        """
        fused = copy.deepcopy(self).eval().requires_grad_(False)
        for module in list(fused.modules()):
            if isinstance(module, Fusable) and (head or module is not fused.head):
                module.fuse()
        return fused

    def _initialise(self, seed: int) -> None:
        for layer, block in zip(self.spec.layers, self.model, strict=True):
            modules = block.named_modules(prefix=f"model.{layer.index}")
            for name, module in reversed(list(modules)):  # children first, so that a parent has the last word
                if hasattr(module, "reset_parameters"):
                    with blaming(self.spec, layer), torch_seeded(seed, name):
                        module.reset_parameters()

    def _fill_sites(self, seed: int) -> None:
        sites = self.sites()
        names = list(sites)
        chosen = {name: rule.activation for rule in self.spec.rules for name in self.select(rule.target, names)}
        for name, site in sites.items():
            with torch_seeded(seed, name):
                site.fill(chosen.get(name, site.native))


def detector_in(model: object) -> Detector:
    """Return the detector itself, from inside any wrapper such as `torch.compile`'s or `AveragedModel`."""
    found = [each for each in model.modules() if isinstance(each, Detector)] if isinstance(model, nn.Module) else []
    if len(found) != 1:
        raise DetlabError(f"Give one detector, such as `detlab.load` returns, and not a {type(model).__name__}.")
    return found[0]
