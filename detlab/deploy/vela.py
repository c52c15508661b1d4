"""What an integer LiteRT file would cost on one of Arm's Ethos-U NPUs, by the estimate of their compiler, Vela."""

import csv
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from detlab.utils.errors import DetlabError

SIZES = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}  # MACs in a cycle
CONFIGURATIONS = [f"ethos-{chip}-{size}" for chip, sizes in SIZES.items() for size in sizes]


@dataclass(frozen=True)
class Estimate:
    cycles: int  # of the NPU alone
    cycles_by_layer: dict[int, int]
    weight_bytes: int  # of the compiled file
    working_bytes: int
    fallbacks: dict[str, int]


def estimate(content: bytes, configuration: str, head: int) -> Estimate:
    """Compile a file for a configuration, with Vela's default system and memory. `head` is the last layer's index."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("model.tflite").write_bytes(content)
        options = ["--accelerator-config", configuration, "--verbose-performance", "--output-dir", "."]
        command = [sys.executable, "-m", "ethosu.vela", "model.tflite", *options]
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if ended.returncode:
            reason = (ended.stdout + ended.stderr).strip().rpartition("\n")[2]
            raise DetlabError(f"Vela cannot compile this model for {configuration}: {reason}")
        (summary,), operators = (_rows(next(folder.glob(f"model_{part}*.csv"))) for part in ("summary", "per-layer"))
        compiled = (folder / "model_vela.tflite").read_bytes()

    by_layer = Counter[int]()
    for operator in operators:
        layer = re.search(r"/model\.(\d+)/", operator["Name"])
        by_layer[int(layer[1]) if layer else head] += int(operator["Op Cycles"])
    areas = {"sram"} | {summary["feature_map_storage_area"].lower()}
    working = sum(float(summary[f"{area}_memory_used"]) for area in areas)  # in KiB
    cycles = int(summary["cycles_total"])
    return Estimate(cycles, dict(sorted(by_layer.items())), len(compiled), round(1024 * working), _on_cpu(compiled))


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def _on_cpu(compiled: bytes) -> dict[str, int]:
    """Count the operators that are left beside the custom one, which holds the NPU's commands."""
    from ai_edge_litert import schema_py_generated as schema

    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    model = schema.ModelT.InitFromPackedBuf(compiled)
    kinds = (names[model.operatorCodes[each.opcodeIndex].builtinCode] for each in model.subgraphs[0].operators)
    return dict(Counter(kind for kind in kinds if kind != "CUSTOM"))
