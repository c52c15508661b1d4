"""Training batches, as a pure function of the seed and the step."""

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detlab.cfg.settings import Augment
from detlab.data.dataset import Dataset
from detlab.data.extra_transforms import ExtraTransforms
from detlab.data.pool import NO_IMAGE, Pool, Sample, pool_bytes
from detlab.data.render import MixUp, Sampling, colour_table, draw_colours, render
from detlab.data.sampler import Sampler
from detlab.data.scenes import SceneDraws, draw_scenes, scene_targets
from detlab.utils.compiling import Compiled
from detlab.utils.devices import cache_budget, on_copy_stream, upload
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import derive_seed, generator

BLOCK_IMAGES = 1024  # at up to 640 pixels; blocks of larger images take the same memory
ALL_ROWS = slice(None)


class Batch(NamedTuple):
    images: Tensor  # [B, 3, S, S] RGB in 0..1, channels last
    targets: Tensor  # [T, 6] image, label and xyxy box. A row of zeros is padding, and T is at least 1.


class _BatchDraws(NamedTuple):
    scenes: SceneDraws
    colours: NDArray[np.float32]
    mixup: tuple[SceneDraws, NDArray[np.float64]] | None  # the second scenes, and their shares


class _PoolKey(NamedTuple):
    size: int
    block: int = 0  # counted from the start of the run
    mosaic: bool = True


def fits_device(images: int, imgsz: int, device: torch.device) -> bool:
    """Tell whether so many decoded images can stay on the device. They pass through the host's memory."""
    return pool_bytes(images, imgsz) <= min(cache_budget(torch.device("cpu")), cache_budget(device))


class Loader:
    """Cuts each epoch's order into blocks of about a thousand images, within which mosaics find their partners.

    A dataset that fits stays on the device. A larger one is decoded a block ahead. The batches are the same.

    Args:
        tile, balance: What an epoch is made of, as in `Sampler`. A tile then counts as an image.
        rows: This rank's rows of each batch. Of a block, only the images that they show are decoded.
        stream_blocks: Decode a block at a time even if all would fit, so that no wait is long.
        decode_on_device: Decode JPEG files there, and not on the host's `workers` threads.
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
        tile: int = 0,
        balance: float = 0,
        rows: slice = ALL_ROWS,
        dtype: torch.dtype = torch.float32,
        compiled: bool = False,
        stream_blocks: bool = False,
        decode_on_device: bool = False,
    ) -> None:
        self.dataset, self.augment, self.batch_size, self.seed = dataset, augment.at_strength(), batch, seed
        self.device, self.workers, self.rows, self.dtype = device, workers, rows, dtype
        self.sampler = sampler = Sampler(dataset, tile, balance)
        self.batches = math.ceil(sampler.per_epoch / batch)  # in an epoch; the last is filled up from the first
        self.waited = 0.0  # seconds that the device stood idle while images were decoded

        block_batches = max(BLOCK_IMAGES * min(640 / imgsz, 1) ** 2 / batch, 1)
        self._blocks = max(round(self.batches / block_batches), 1)  # in an epoch
        self._block_starts = np.arange(self._blocks + 1) * self.batches // self._blocks
        self._extra = ExtraTransforms(augment.albumentations) if augment.albumentations else None
        self._decode_on_device = decode_on_device and not (self._extra or tile)
        self._resident = fits_device(len(sampler), imgsz, device) and not self._extra
        self._resident &= not (stream_blocks and self._blocks > 1)
        sides = sampler.windows[:, 2:] - sampler.windows[:, :2]
        host_bytes = 3 * sides.prod(axis=1).sum() if self._extra else pool_bytes(len(sampler), imgsz)
        self._host_keeps = host_bytes <= cache_budget(torch.device("cpu")) and not self._resident
        self._render = Compiled(render, "Augmentation") if compiled else render
        self._pools: dict[_PoolKey, Future[Pool]] = {}
        self._ahead = ThreadPoolExecutor(1)
        self._queued: torch.cuda.Event | None = None
        self._order = functools.lru_cache(2)(self._order_of)
        self._reader = functools.lru_cache(1)(self._reader_at)
        self._decode = functools.lru_cache(workers + 1)(sampler.decode)  # the images that are being cut into tiles

    def batch(self, step: int, size: int, *, mosaic: bool = True) -> Batch:
        """Return the batch of a step at `size` pixels. Without `mosaic` there is no MixUp either."""
        self._let_device_catch_up()
        pool, draws = self._pool(_PoolKey(size, self._block_of(step), mosaic)), self._draw(step, size, mosaic)
        scenes, mixup = draws.scenes.lay_out(pool), None
        targets = scene_targets(scenes, pool, size)
        if draws.mixup:
            others, shares = draws.mixup[0].lay_out(pool), draws.mixup[1]
            mixup = MixUp(Sampling.of(others, pool), upload(shares.astype(np.float32), self.device))
            added = scene_targets(others, pool, size)
            targets = np.vstack([targets, added[shares[added[:, 0].astype(int)] > 0]])

        if isinstance(self._render, Compiled):
            torch._dynamo.maybe_mark_dynamic(pool.pixels, 0)  # blocks differ in their number of images
        colours = colour_table(draws.colours, self.device)
        images = self._render(pool.pixels, Sampling.of(scenes, pool), mixup, colours, size, self.dtype)
        return Batch(images, upload((targets if len(targets) else np.zeros((1, 6))).astype(np.float32), self.device))

    def close(self) -> None:
        self._ahead.shutdown(cancel_futures=True)
        self._pools.clear()
        self._reader.cache_clear()

    def _let_device_catch_up(self) -> None:
        """Keep the GPU's queue a step or two long. Its JPEG decoder waits for all queued work before it starts."""
        if self._decode_on_device and self.device.type == "cuda":
            if self._queued:
                self._queued.synchronize()
            self._queued = torch.cuda.current_stream().record_event()

    def _draw(self, step: int, size: int, mosaic: bool) -> _BatchDraws:
        """Draw for the whole batch, so that the number of ranks changes nothing, and keep `rows`."""
        epoch, index = divmod(step, self.batches)
        order, steps = self._order(epoch), self._steps_of(self._block_of(step))
        chosen = order[index * self.batch_size :][: self.batch_size]
        partners = order[steps.start % self.batches * self.batch_size :][: len(steps) * self.batch_size]
        augment = self.augment if mosaic else self.augment.model_copy(update={"mosaic": 0, "mixup": 0})
        random, count, rows = generator(self.seed, "batch", epoch, index), len(chosen), self.rows

        scenes, colours = draw_scenes(random, chosen, partners, size, augment), draw_colours(random, count, augment)
        if not augment.mixup:
            return _BatchDraws(scenes[rows], colours[rows], None)
        others = draw_scenes(random, random.choice(partners, count), partners, size, augment)
        shares = random.beta(32, 32, count) * (random.random(count) < augment.mixup)
        return _BatchDraws(scenes[rows], colours[rows], (others[rows], shares[rows]))

    def _order_of(self, epoch: int) -> NDArray[np.int64]:
        order = self.sampler.order(generator(self.seed, "order", epoch), self._block_starts[1:-1] * self.batch_size)
        return np.resize(order, self.batches * self.batch_size)

    def _block_of(self, step: int) -> int:
        epoch, index = divmod(step, self.batches)
        return epoch * self._blocks + int(np.searchsorted(self._block_starts, index, "right")) - 1

    def _steps_of(self, block: int) -> range:
        epoch, block = divmod(block, self._blocks)
        return range(*(epoch * self.batches + self._block_starts[block : block + 2]))

    def _pool(self, key: _PoolKey) -> Pool:
        keys = [_PoolKey(key.size)] if self._resident else [key, key._replace(block=key.block + 1)]
        current = self._pools.get(keys[0]) or self._start_filling(keys[0])
        while self.device.type == "cuda" and not current.done() and not torch.cuda.current_stream().query():
            wait([current], timeout=0.001)  # while the GPU has queued work, no time is lost
        start = time.perf_counter()
        error = current.exception()
        self.waited += time.perf_counter() - start
        if error and not isinstance(error, DetlabError | MemoryError | torch.OutOfMemoryError):
            raise DetlabError(f"A thread that loads images failed: {error!r}. --resume continues the run.") from error

        # Older pools are let go only now: a fill must not get memory that steps queued after its start still read.
        self._pools = {key: self._pools[key] for key in keys if key in self._pools} | {keys[0]: current}
        if keys[-1] not in self._pools:
            self._pools[keys[-1]] = self._start_filling(keys[-1])
        return current.result()

    def _start_filling(self, key: _PoolKey) -> Future[Pool]:
        return self._ahead.submit(on_copy_stream(functools.partial(self._fill, key), self.device))

    def _fill(self, key: _PoolKey) -> Pool:
        images = np.arange(len(self.sampler)) if self._resident else self._images_shown(key)
        if self._decode_on_device:
            return Pool.from_jpegs(images, self.dataset, key.size, self.device)
        epoch, read = key.block // self._blocks, self._reader(None if self._extra else key.size)

        def transformed(image: int) -> Sample:
            if not self._extra:
                return read(image)
            return self._extra(read(image), key.size, derive_seed(self.seed, "extra", epoch, image))

        pool = Pool.from_host(images, transformed, key.size, self.device, self.workers, self.sampler.images[images])
        self._decode.cache_clear()
        return pool

    def _images_shown(self, key: _PoolKey) -> NDArray[np.int64]:
        batches = [self._draw(step, key.size, key.mosaic) for step in self._steps_of(key.block)]
        scenes = [draws.scenes for draws in batches] + [draws.mixup[0] for draws in batches if draws.mixup]
        return np.setdiff1d(np.concatenate([each.images for each in scenes]), [NO_IMAGE])

    def _reader_at(self, size: int | None) -> Callable[[int], Sample]:
        read = functools.partial(self.sampler.read, size=size, decode=self._decode)
        return functools.cache(read) if self._host_keeps else read
