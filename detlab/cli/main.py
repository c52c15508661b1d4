"""The `detlab` command. Each subcommand is imported when it is used, so that `--help` is quick."""

import atexit
import ctypes
import gc
import io
import os
import platform
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError, UnusedCliTokensError

from detlab import __version__
from detlab.utils.errors import DetlabError, StoppedError

COMMANDS = {
    "train": "Train a detector, and score it.",
    "val": "Score weights on a dataset, or a COCO results file.",
    "ablate": "Train arms × seeds, and say which arm to use and what it may cost.",
    "compare": "Compare finished runs, or COCO results files, with the first.",
    "check": "Describe a dataset, and list its problems.",
    "model": "Show a model's layers, parameters, GFLOPs and activations.",
    "activations": "List the activations, and plot each with its derivative.",
    "predict": "Find objects in images, folders and videos.",
    "export": "Write weights as a checked ONNX, OpenVINO, LiteRT or ncnn file.",
    "swap": "Give trained weights another activation, and recover their accuracy.",
    "search": "Find the mix of activations that suits a chip, and distil weights to it.",
    "demo": "Run a small study on generated images, with no download.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for a mistake of the user's, 128 + N after signal N."""
    atexit.register(gc.freeze)  # or Python spends half a second collecting the objects of torch on its way out
    gc.set_threshold(50_000)  # and a tenth of the time of importing torch on collecting among its new objects
    words = sys.argv[1:] if arguments is None else []
    if {"predict", "val"} & set(words[:1]) and not any(word.endswith(("cpu", "--help")) for word in words):
        threading.Thread(target=_start_cuda_driver).start()
    if {"train", "ablate", "swap", "search", "demo", "predict"} & set(words[:1]) and platform.libc_ver()[0] == "glibc":
        _keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack the letters of a user's names
    app = App(
        "detlab",
        "Train YOLO-style detectors, swap their activations, and measure what that changes.",
        version=__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        suppress_keyboard_interrupt=False,
        result_action="return_value",
    )
    for place, (name, summary) in enumerate(COMMANDS.items()):
        module = {"demo": "ablate", "swap": "train"}.get(name, name)
        app.command(f"detlab.cli.{module}:{name}", name=name, help=summary, sort_key=place)
    try:
        status = app(arguments, exit_on_error=False, print_error=False) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`. Python flushes again at exit, so that must lead nowhere.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except StoppedError as error:
        print(error, file=sys.stderr)
        return 128 + error.signal
    except (DetlabError, CycloptsError) as error:
        advice = isinstance(error, CycloptsError) and _advise_on_setting(error)
        print(f"Error: {advice or error}", file=sys.stderr)
        return 2
    except MemoryError:
        print("Error: Out of memory. Give a smaller --batch or --imgsz, or stop other programs.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _advise_on_setting(error: CycloptsError) -> str | None:
    """Say how to give a setting that was typed as `fliplr=0`, or as an option that it does not have."""
    from detlab.cfg.settings import Settings
    from detlab.cfg.translation import ADVICE, RENAMED

    if not {"train", "ablate", "swap", "search"} & set(error.command_chain or ()):
        return None
    if isinstance(error, UnknownOptionError):
        word = error.token.keyword or error.token.value
    elif isinstance(error, UnusedCliTokensError) and error.unused_tokens:
        word = error.unused_tokens[0]
    else:
        return None
    key = word.partition("=")[0].lstrip("-").replace("-", "_")
    if key in ADVICE:
        return f"{word}: {ADVICE[key]}"
    if key in (*RENAMED, *Settings.dotted_keys()):
        return f"{word}: give this setting as --set {key}=VALUE."
    return None


def _keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the system, after which every step faults its pages in again.

    This cannot be undone, so the Python functions leave it to the user's process.
    """
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(mmap_threshold, 2**25)  # the most that it allows
    libc.mallopt(trim_threshold, 2**31 - 1)


def _start_cuda_driver() -> None:
    """Start NVIDIA's driver, if there is one, while torch is being imported. It takes no memory on any GPU."""
    os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # torch would set this too late for the driver to see it
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuInit(0)
