"""A generated dataset of shapes on cluttered backgrounds, which a small detector learns in seconds."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from detlab.cfg.yaml_files import write_yaml
from detlab.utils.seeding import generator

SHAPES = {  # outlines within the unit square
    "disc": (1 + np.stack([np.cos(_turn := np.linspace(0, 2 * np.pi, 33)), np.sin(_turn)], axis=1)) / 2,
    "block": np.array([[0, 0], [1, 0], [1, 1], [0, 1]]),
    "wedge": np.array([[0.5, 0], [1, 1], [0, 1]]),
}


def write_shapes(folder: Path, *, train: int = 256, val: int = 96, size: int = 96, seed: int = 0) -> Path:
    """Write a dataset in the YOLO layout, and return its YAML. The same arguments give the same files."""
    for split, count in {"train": train, "val": val}.items():
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True, exist_ok=True)
        labels.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image, lines = _draw(generator(seed, "shapes", split, index), size)
            (images / f"{index:05}.jpg").write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
            (labels / f"{index:05}.txt").write_text("".join(lines))
    write_yaml(folder / "data.yaml", {"train": "images/train", "val": "images/val", "names": list(SHAPES)})
    return folder / "data.yaml"


def _draw(random: np.random.Generator, size: int) -> tuple[NDArray[np.uint8], list[str]]:
    """One to four shapes, each within a quarter of the image, and their lines of YOLO text."""
    clouds = cv2.resize(random.uniform(20, 110, (4, 4, 3)), (size, size), interpolation=cv2.INTER_CUBIC)
    image = (clouds + random.normal(0, 6, clouds.shape)).clip(0, 255).astype(np.uint8)
    lines = []
    for quarter in random.permutation(4)[: random.integers(1, 5)]:
        label, sides = random.integers(len(SHAPES)), random.uniform(0.26, 0.42) * random.uniform(0.85, 1.15, 2)
        corner = np.array(divmod(quarter, 2)) / 2 + random.random(2) * (0.5 - sides)
        outline = (corner + [*SHAPES.values()][label] * sides) * size - 0.5
        ink = random.uniform(130, 255, 3).tolist()
        cv2.fillPoly(image, [np.round(outline * 16).astype(np.int32)], ink, cv2.LINE_AA, shift=4)
        lines.append(f"{label} {' '.join(f'{value:.5f}' for value in (*(corner + sides / 2), *sides))}\n")
    return image, lines
