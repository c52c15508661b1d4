"""The table of mAP and latency, in fp32 and INT8, for weights that differ in their activation.

python benchmarks/deployment.py DATA silu.pt runs/hardswish/last.safetensors ... [--imgsz 320] [--threads 1]

Each is exported for one square image. Latency is ONNX Runtime's median on the CPU, with all the files taking turns.
"""

import argparse
import tempfile
from pathlib import Path

import detlab
from detlab.data.readers import read_data
from detlab.deploy.export import export_onnx
from detlab.deploy.latency import latencies
from detlab.deploy.quantise import quantise
from detlab.deploy.runtime import OnnxNetwork


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("weights", type=Path, nargs="+")
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--threads", type=int, default=1, help="of ONNX Runtime, for the latency")
    parser.add_argument("--seconds", type=float, default=20, help="spent on the latency")
    options = parser.parse_args()

    train = read_data(options.data).splits["train"]
    networks, aps = [], []
    with tempfile.TemporaryDirectory() as folder:
        fp32, int8 = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        for weights in options.weights:
            export_onnx(detlab.load(weights), fp32, options.imgsz)
            quantise(fp32, int8, train)
            aps += [detlab.val(file, options.data).metrics["AP"] for file in (fp32, int8)]
            networks += [OnnxNetwork(file, options.threads) for file in (fp32, int8)]
    times = latencies(networks, options.imgsz, options.seconds)

    print("| Activation | fp32 mAP50-95 | INT8 mAP50-95 | fp32 latency, ms | INT8 latency, ms |")
    print("|---|---|---|---|---|")
    for row in range(0, len(networks), 2):
        figures = [f"{100 * ap:.1f}" for ap in aps[row : row + 2]] + [f"{time:.1f}" for time in times[row : row + 2]]
        print(f"| {', '.join(networks[row].header.activations)} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
