"""Training batches, as a pure function of the seed and the step."""

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detlab.cfg.settings import Augment
from detlab.data.dataset import Dataset
from detlab.data.extra_transforms import ExtraTransforms
from detlab.data.pool import Pool, Sample, pool_bytes, read_sample
from detlab.data.render import draw_colours, recolour, render
from detlab.data.scenes import draw_scenes, scene_targets
from detlab.utils.devices import cache_budget, upload
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import derive_seed, generator

BLOCK_IMAGES = 1024  # at up to 640 pixels; blocks of larger images take the same memory


class Batch(NamedTuple):
    images: Tensor  # [B, 3, S, S] RGB in 0..1, channels last
    targets: Tensor  # [T, 6] image, label and xyxy box. A row of zeros is padding, and T is at least 1.


class Loader:
    """Cuts each epoch's order into blocks of about a thousand images, within which mosaics find their partners.

    A dataset that fits stays on the device. A larger one is decoded a block ahead. The batches are the same.
    With `short_waits`, no more than a block is ever decoded at once.
    """

    def __init__(
        self,
        dataset: Dataset,
        augment: Augment,
        *,
        batch: int,
        imgsz: int,
        seed: int,
        device: torch.device,
        workers: int,
        short_waits: bool = False,
    ) -> None:
        self.dataset, self.augment, self.batch_size, self.seed = dataset, augment.at_strength(), batch, seed
        self.device, self.workers = device, workers
        self.batches = math.ceil(len(dataset) / batch)  # in an epoch; the last is filled up from the first
        self.waited = 0.0  # seconds spent waiting for images to be decoded

        block_batches = max(BLOCK_IMAGES * min(640 / imgsz, 1) ** 2 / batch, 1)
        blocks = max(round(self.batches / block_batches), 1)
        self._block_starts = np.arange(blocks + 1) * self.batches // blocks
        self._extra = ExtraTransforms(augment.albumentations) if augment.albumentations else None
        fits_host, fits_device = (
            pool_bytes(len(dataset), imgsz) <= cache_budget(place) for place in (torch.device("cpu"), device)
        )
        self._resident = fits_host and fits_device and not self._extra and not (short_waits and blocks > 1)
        self._host_keeps = fits_host and not self._resident
        self._pools: dict[tuple[int, int], Future[Pool]] = {}  # by size, and by block counted from the run's start
        self._ahead = ThreadPoolExecutor(1)
        self._order = functools.lru_cache(2)(self._order_of)
        self._reader = functools.lru_cache(1)(self._reader_at)

    def batch(self, step: int, size: int, *, mosaic: bool = True, rows: slice = slice(None)) -> Batch:
        """The batch of a step at `size` pixels, or some of its `rows`. Without `mosaic` there is no MixUp either."""
        epoch, index = divmod(step, self.batches)
        block = epoch * (len(self._block_starts) - 1) + int(np.searchsorted(self._block_starts, index, "right")) - 1
        pool, partners = self._pool(block, size), self._block_images(block)
        chosen = self._order(epoch)[index * self.batch_size :][: self.batch_size]
        augment = self.augment if mosaic else self.augment.model_copy(update={"mosaic": 0, "mixup": 0})
        random = generator(self.seed, "batch", epoch, index)

        scenes = draw_scenes(random, pool, chosen, partners, size, augment)[rows]
        colours = draw_colours(random, len(chosen), augment)[rows]
        images, targets = render(scenes, pool, size), scene_targets(scenes, pool, size)
        if augment.mixup:
            others = draw_scenes(random, pool, random.choice(partners, len(chosen)), partners, size, augment)[rows]
            shares = (random.beta(32, 32, len(chosen)) * (random.random(len(chosen)) < augment.mixup))[rows]
            images.lerp_(render(others, pool, size), upload(shares.astype(np.float32), self.device).view(-1, 1, 1, 1))
            added = scene_targets(others, pool, size)
            targets = np.vstack([targets, added[shares[added[:, 0].astype(int)] > 0]])

        images = recolour(images, colours).contiguous(memory_format=torch.channels_last)
        return Batch(images, upload((targets if len(targets) else np.zeros((1, 6))).astype(np.float32), self.device))

    def close(self) -> None:
        self._ahead.shutdown(cancel_futures=True)
        self._pools.clear()
        self._reader.cache_clear()

    def _order_of(self, epoch: int) -> NDArray[np.int64]:
        order = generator(self.seed, "order", epoch).permutation(len(self.dataset))
        return np.resize(order, self.batches * self.batch_size)

    def _block_images(self, block: int) -> NDArray[np.int64]:
        epoch, block = divmod(block, len(self._block_starts) - 1)
        start, stop = self._block_starts[block : block + 2] * self.batch_size
        return self._order(epoch)[start:stop]

    def _pool(self, block: int, size: int) -> Pool:
        keys = [(size, 0)] if self._resident else [(size, block), (size, block + 1)]
        self._pools = {key: self._pools.get(key) or self._ahead.submit(self._fill, *key) for key in keys}
        start = time.perf_counter()
        error = self._pools[keys[0]].exception()
        self.waited += time.perf_counter() - start
        if error and not isinstance(error, DetlabError | MemoryError | torch.OutOfMemoryError):
            raise DetlabError(f"A thread that loads images failed: {error!r}. --resume continues the run.") from error
        return self._pools[keys[0]].result()

    def _fill(self, size: int, block: int) -> Pool:
        images = np.arange(len(self.dataset)) if self._resident else np.unique(self._block_images(block))
        epoch, read = block // (len(self._block_starts) - 1), self._reader(size)

        def transformed(image: int) -> Sample:
            sample = read(image)
            return self._extra(sample, size, derive_seed(self.seed, "extra", epoch, image)) if self._extra else sample

        return Pool.fill(images, transformed, size, self.device, self.workers)

    def _reader_at(self, size: int) -> Callable[[int], Sample]:
        read = functools.partial(read_sample, self.dataset, size=size)
        return functools.cache(read) if self._host_keeps else read
