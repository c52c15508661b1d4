"""`detlab.search`. The command's help imports this module, so all that is heavy is imported late."""

import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detlab.api.weights import with_kept_weights
from detlab.utils.errors import DetlabError

if TYPE_CHECKING:
    from detlab.mixes.records import SearchResult


def search(
    *,
    acts: Sequence[str] | None = None,
    target: str | None = None,
    int8: bool | None = None,
    speedup: float | None = None,
    max_loss: float | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    config: str | Path | None = None,
    set: Mapping[str, Any] | Iterable[str] = (),
    started: float | None = None,
    **options: Any,
) -> "SearchResult":
    """Find the mix of activations that suits a target, and distil trained weights to it.

    It needs --weights, --data, --acts, --target, and --speedup or --max-loss. It also takes the options of `swap`.

    Args:
        acts: The activations that a layer may get in place of its own.
        target: onnxruntime, openvino, litert, ncnn, an NPU such as ethos-u55-256, or your own board.
        int8: Price in INT8 on onnxruntime or openvino. LiteRT and the NPUs always are.
        speedup: How many times as fast the mix must be, as in 1.25. It is then the most accurate such mix.
        max_loss: The mAP50-95, as a fraction, that the mix may lose: 0.01 is a point. It is then the fastest such mix.
        out: The search's folder (a new one under runs/). A search that is there is continued.
        resume: Continue the search in --out, and fail if there is none.
    """
    started = started or time.time()
    from detlab.cfg.loader import gather_options
    from detlab.mixes.request import plan_search, read_state
    from detlab.models.plugins import load_plugins
    from detlab.utils.folders import new_folder

    load_plugins()
    given = gather_options(with_kept_weights(options), set, Path(config) if config else None)
    stored = read_state(Path(out)) if out else None
    if resume and not (stored or "data" in given):
        raise DetlabError("--resume continues the search in --out. Give the folder of one.")
    names = [acts] if isinstance(acts, str) else acts
    goal = {"acts": names, "target": target, "int8": int8, "speedup": speedup, "max_loss": max_loss}
    planned = plan_search({key: value for key, value in goal.items() if value is not None}, given, stored, started)
    return planned.run(Path(out) if out else new_folder("search"), stored)
