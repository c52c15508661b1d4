"""`torch.compile`, with eager execution as the fallback."""

from collections.abc import Callable
from typing import Any

import torch

from detlab.utils.console import log

MOST_VARIANTS = 4096  # of one function. Each arm and image size of a study is one, and PyTorch's own limit is 8.
# By default, Inductor stores each BatchNorm's output in fp32 for the backward pass, which moves half as much memory
# again as computing it twice. Far higher thresholds make compiling take exponential time.
INLINING: dict[str, Any] = {
    "realize_reads_threshold": 12,
    "realize_acc_reads_threshold": 24,
    "realize_opcount_threshold": 100,
}


class Compiled:
    """Calls `function` as one compiled graph for each input shape. If that fails, it says so once and runs eagerly.

    Dimensions marked with `torch._dynamo.maybe_mark_dynamic` may vary within a graph.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self.failed = False
        self._compiled = torch.compile(function, fullgraph=True, dynamic=False, options=INLINING)

    def __call__(self, *arguments: Any) -> Any:
        from torch._dynamo import config, exc
        from torch._functorch import config as autograd_config

        if not self.failed:
            try:
                # The backward pass is compiled along with the forward pass, so that it fails before anything has run.
                with (
                    config.patch(recompile_limit=MOST_VARIANTS, accumulated_recompile_limit=MOST_VARIANTS),
                    autograd_config.patch(force_non_lazy_backward_lowering=True),
                ):
                    return self._compiled(*arguments)
            except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
                cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
                log.warning(f"{self.name} cannot be compiled ({cause}). It runs eagerly, which is slower.")
                self.failed = True
        return self.function(*arguments)
