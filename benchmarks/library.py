"""Times a written library beside ONNX Runtime and the saved module: ``python -m benchmarks.library [MODEL]...``.

It measures how soon a new process answers, its peak memory, and steady calls. The models are downloaded.
"""

from __future__ import annotations

import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers
from tabulate import tabulate
from torch import nn

import fxfusion
from benchmarks import int8_peers, peers
from benchmarks.models import TOKENS, from_hub, load
from benchmarks.peers import Inputs
from benchmarks.texts import paragraphs
from fxfusion.support.timing import IDLE_SECONDS, speed_up, time_interleaved

Subject = tuple[nn.Module, Inputs, dict[str, Any]]  # with the settings of optimize
LIBRARY, PEER, SAVED = "library", "ONNX Runtime", "torch.load"
# What a new process runs in the model's folder, between _FIRST and _LAST.
_FIRST = "import sys, numpy; threads = int(sys.argv[1]); inputs = [*numpy.load('inputs.npz').values()]"
PROGRAMS = {
    LIBRARY: "from library import model; model.Model(threads)(*inputs)",
    PEER: """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession("peer.onnx", options, providers=["CPUExecutionProvider"])
session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs)})
""",
    SAVED: """
import torch
torch.set_num_threads(threads)
torch.load("module.pt", weights_only=False)(*map(torch.from_numpy, inputs))
""",
}
_LAST = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], flush=True)"


def _minilm() -> Subject:
    model, inputs = load("minilm")
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    return model, inputs, {"dynamic_shapes": ((sizes, sizes),)}


def _distilbert_int8() -> Subject:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = from_hub(transformers.AutoModelForSequenceClassification, name, "input_ids", "attention_mask")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        paragraphs()[:16], max_length=TOKENS, truncation=True, padding="max_length", return_tensors="pt"
    )
    calibration = [*zip(tokens["input_ids"].split(1), tokens["attention_mask"].split(1))]
    return model, calibration[0], {"precision": "int8", "calibration": calibration}


MODELS: dict[str, Callable[[], Subject]] = {
    "resnet50": lambda: (*load("resnet50"), {}),
    "minilm": _minilm,
    "distilbert_int8": _distilbert_int8,
}


def prepare(name: str, folder: Path) -> None:
    model, inputs, settings = MODELS[name]()
    module = fxfusion.optimize(model, inputs, **settings)
    fxfusion.write_library(module, folder / "library")
    torch.save(module, folder / "module.pt")
    peers.export_onnx(model, inputs, exported := folder / "peer.onnx")
    if "precision" in settings:
        int8_peers.onnx_runtime(exported, settings["calibration"], is_transformer=True)
        exported.with_stem("int8").replace(exported)
    np.savez(folder / "inputs.npz", *(x.numpy() for x in inputs))


def _first_answer(program: str, folder: Path) -> tuple[float, float]:
    """Seconds from the start of the process, and its peak in MB."""
    command = [sys.executable, "-c", "\n".join([_FIRST, program, _LAST]), str(torch.get_num_threads())]
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        assert process.stdout
        kilobytes = int(process.stdout.readline())
        return time.perf_counter() - started, kilobytes * 1024 / 1e6


def measure(folder: Path, rounds: int, seconds: float) -> list[dict[str, Any]]:
    starts: dict[str, list[tuple[float, float]]] = {name: [] for name in PROGRAMS}
    shuffler = random.Random(0)
    for _ in range(rounds + 1):  # the first fills the caches of files and of bytecode
        for name in shuffler.sample([*PROGRAMS], len(PROGRAMS)):
            starts[name].append(_first_answer(PROGRAMS[name], folder))
    arrays = [*np.load(folder / "inputs.npz").values()]
    inputs = tuple(map(torch.from_numpy, arrays))
    run = runpy.run_path(str(folder / "library/model.py"))["Model"](torch.get_num_threads())
    calls: dict[str, Callable[[], Any]] = {
        LIBRARY: partial(run, *arrays),
        PEER: peers.onnx_runtime(folder / "peer.onnx", inputs),
        SAVED: partial(torch.load(folder / "module.pt", weights_only=False), *inputs),
    }
    torch.testing.assert_close(torch.from_numpy(calls[LIBRARY]()[0]), calls[SAVED]())
    timings = time_interleaved(calls, seconds * len(calls), IDLE_SECONDS)
    files = {LIBRARY: "library/*.*", PEER: "peer.onnx*", SAVED: "module.pt"}
    return [
        {
            "contender": name,
            "first answer s": statistics.median(start[0] for start in starts[name][1:]),
            "peak MB": statistics.median(start[1] for start in starts[name][1:]),
            "steady ms": timings[name].median * 1e3,
            "library's steady speed-up": speed_up(timings[LIBRARY], timings[name]),
            "files MB": sum(path.stat().st_size for path in folder.glob(files[name])) / 1e6,
        }
        for name in PROGRAMS
    ]


@click.command()
@click.argument("models", nargs=-1, type=click.Choice([*MODELS]))
@click.option("--rounds", default=5, help="How many new processes each contender gets.")
@click.option("--seconds", default=3.0, help="Of steady calls, for each contender.")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder whose prepared models serve again.")
def main(models: tuple[str, ...], rounds: int, seconds: float, keep: Path | None) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        for name in models or MODELS:
            (folder := Path(keep or temporary, name)).mkdir(parents=True, exist_ok=True)
            if not (folder / "inputs.npz").exists():
                prepare(name, folder)
            rows += [{"model": name} | row for row in measure(folder, rounds, seconds)]
    click.echo(tabulate(rows, "keys", "github", floatfmt=".3g"))


if __name__ == "__main__":
    main()
