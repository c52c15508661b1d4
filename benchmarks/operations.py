"""Count the tensor operations of one training step, beside Ultralytics'. It needs no GPU, and times nothing.

python benchmarks/operations.py [MODEL ...]

On a GPU the host launches each operation, unless the step is captured, and waits for the device at each read-back.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from peer import go_offline
from torch.utils._python_dispatch import TorchDispatchMode

from detlab.cfg.loader import load_settings
from detlab.data.demo import write_shapes
from detlab.training.plan import make_plan
from detlab.training.trainer import Trainer


class Counting(TorchDispatchMode):
    operations = read_backs = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.operations += not operation.is_view and "empty" not in operation.__name__
        indices = arguments[1] if operation.__name__.startswith(("index.", "index_put")) else None
        if indices is None:
            self.read_backs += bool(
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}
            )
        else:
            self.read_backs += any(index is not None and index.dtype == torch.bool for index in indices)
        return operation(*arguments, **(keywords or {}))


def count(step: Callable[[], None]) -> str:
    step()
    with Counting() as counting:
        step()
    return f"{counting.operations:,} operations, {counting.read_backs} read-backs"


def compare(model: str, folder: Path) -> None:
    """In fp32, with SGD and a moving average on both sides."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils.torch_utils import ModelEMA

    options = {"data": write_shapes(folder / "data", train=16, val=1), "model": model, "imgsz": 96, "device": "cpu"}
    trainer = Trainer(make_plan(load_settings(options | {"recipe": "reference", "amp": "off"})), folder, 0)
    (images, targets), numbers = trainer.loader.batch(0, 96), torch.tensor([0.01, 0.01, 0.9, 0])
    print(f"{model}: detlab {count(lambda: trainer.step(images, targets, numbers))}")

    peer = DetectionModel(f"{model}.yaml", nc=3, verbose=False).train()
    peer.args, average = get_cfg(), ModelEMA(peer)
    optimiser = torch.optim.SGD(peer.parameters(), 0.01, 0.9, nesterov=True, foreach=True)
    starts, ends = (targets[:, 2:] / 96).chunk(2, dim=1)
    boxes = torch.cat([(starts + ends) / 2, ends - starts], dim=1)
    batch = {"img": images, "batch_idx": targets[:, 0], "cls": targets[:, 1:2], "bboxes": boxes}

    def peer_step() -> None:
        peer(batch)[0].sum().backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 10, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        average.update(peer)

    print(f"{model}: Ultralytics {count(peer_step)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        go_offline(Path(scratch))
        for name in sys.argv[1:] or ["yolov8n", "yolo26n"]:
            compare(name, Path(scratch))
