"""Measures int8 and bfloat16 against float32 and the peers: ``python -m benchmarks.precision [ROW]...``.

It needs the precision-benchmarks extra. Each row runs in a new process, and the models are downloaded.
"""

from __future__ import annotations

import copy
import io
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import timm
import torch
import torch.nn.functional as F
import transformers
from tabulate import tabulate
from torch import nn

import fxfusion
from benchmarks import int8_peers, real_inputs
from benchmarks.int8_peers import Prepared
from benchmarks.models import from_hub
from benchmarks.peers import Inputs, export_onnx
from fxfusion.budget.error import error_of, squares_of
from fxfusion.support.timing import IDLE_SECONDS, speed_up, time_interleaved
from fxfusion.targets.codegen.runtime.compiler import system_compiler

SECONDS = 2.0
FLOAT32, INT8, MATCHED = "float32", "int8", "int8, at the faster peer's error"
INT8_PEERS = {"ONNX Runtime int8": int8_peers.onnx_runtime, "OpenVINO int8": int8_peers.openvino}
Subject = tuple[nn.Module, real_inputs.Split]
Row = dict[str, Any]


def _resnet(name: str) -> Subject:
    model: Any = timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()
    return model, real_inputs.photographs(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def _text(auto_class: Any, name: str) -> Subject:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return from_hub(auto_class, name, "input_ids", "attention_mask"), real_inputs.sentences(tokenizer)


def _vit() -> Subject:
    model = from_hub(
        transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", "pixel_values"
    )
    return model, real_inputs.photographs([0.5] * 3, [0.5] * 3)


MODELS: dict[str, Callable[[], Subject]] = {
    "resnet18": partial(_resnet, "resnet18"),
    "resnet50": partial(_resnet, "resnet50"),
    "minilm": partial(_text, transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
    "distilbert_sst2": partial(
        _text,
        transformers.AutoModelForSequenceClassification,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    "vit_base": _vit,
    "bert_base": partial(_text, transformers.AutoModel, "google-bert/bert-base-uncased"),
}


def _answers(prepared: Prepared, inputs: Sequence[Inputs]) -> list[torch.Tensor]:
    answers = (prepared(each)() for each in inputs)
    return [x if torch.is_tensor(x) else torch.tensor(x[0]) for x in answers]


def _error(expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]) -> float:
    return error_of([*map(squares_of, expected, actual)])


def _quality(expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]) -> Row:
    """Hidden states are compared as sentence embeddings, and logits by their largest."""
    a, b = torch.cat([*expected]), torch.cat([*actual])
    if a.ndim == 3:
        return {
            "held-out error": _error(expected, actual),
            "cosine": F.cosine_similarity(a.mean(1), b.mean(1)).mean(),
        }
    return {"held-out error": _error(expected, actual), "top-1": (a.argmax(1) == b.argmax(1)).float().mean()}


def _calling(module: Any) -> Prepared:
    return lambda inputs: partial(module, *inputs)


def _saved_bytes(module: Any) -> int:
    torch.save(module, file := io.BytesIO())
    return file.tell()


def _timed(prepared: dict[str, Prepared], inputs: Inputs) -> Any:
    calls = {name: each(inputs) for name, each in prepared.items()}
    return time_interleaved(calls, SECONDS * len(calls), IDLE_SECONDS)


def against_peers(name: str) -> dict[str, Row]:
    model, (calibration, held_out) = MODELS[name]()
    prepared: dict[str, Prepared] = {}
    rows: dict[str, Row] = {}

    def ours(title: str, **settings: Any) -> None:
        started = time.perf_counter()
        result = fxfusion.PassRunner(target="codegen", **settings).run(model, calibration[0])
        prepared[title], kinds = _calling(result.module), [*result.report.precisions.values()]
        rows[title] = {
            "prepared s": time.perf_counter() - started,
            "saved MB": _saved_bytes(result.module) / 1e6,
        }
        rows[title]["layers"] = f"{len(kinds) - kinds.count(FLOAT32)} of {len(kinds)}" if kinds else None

    ours(FLOAT32)
    ours(INT8, precision="int8", calibration=calibration)
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, calibration[0], path := Path(folder, "model.onnx"))
        prepared |= {
            peer: quantize(path, calibration, "resnet" not in name) for peer, quantize in INT8_PEERS.items()
        }
        if system_compiler().cpu.bfloat16_dot > 1:
            ours("bfloat16", precision="bfloat16", calibration=calibration)
            prepared["OpenVINO bfloat16"] = int8_peers.openvino_bfloat16(path)
    expected, unseen = (_answers(_calling(model), inputs) for inputs in (calibration, held_out))
    trial = _timed({peer: prepared[peer] for peer in INT8_PEERS}, held_out[0])
    faster = min(INT8_PEERS, key=lambda peer: trial[peer].median)
    error = _error(expected, _answers(prepared[faster], calibration))
    ours(MATCHED, precision="int8", calibration=calibration, max_error=error)
    timings = _timed(prepared, held_out[0])
    return {
        title: {
            "ms": timings[title].median * 1e3,
            "/ float32": speed_up(timings[title], timings[FLOAT32]),
            "/ faster int8 peer": min(speed_up(timings[title], timings[peer]) for peer in INT8_PEERS),
            "calibration error": _error(expected, _answers(each, calibration)),
            **_quality(unseen, _answers(each, held_out)),
            **rows.get(title, {}),
        }
        for title, each in prepared.items()
    }


def pt2e() -> dict[str, Row]:
    """Rounding that falls the other way spreads, so the reference is also compared with itself, without oneDNN."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    model, (calibration, held_out) = MODELS["resnet18"]()
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = prepare_pt2e(torch.export.export(model, calibration[0]).module(), quantizer)
    _answers(_calling(observed), calibration)
    reference = convert_pt2e(observed)
    prepared = {"PT2E reference": _calling(reference)} | {
        title: _calling(fxfusion.optimize(each, calibration[0], target="codegen"))
        for title, each in ((FLOAT32, model), ("PT2E", reference))
    }
    answers = {title: _answers(each, held_out) for title, each in prepared.items()}
    expected = answers["PT2E reference"]
    with torch.backends.mkldnn.flags(enabled=False):
        answers["PT2E reference"] = _answers(_calling(reference), held_out)
    timings = _timed(prepared, held_out[0])
    return {
        title: {"ms": timing.median * 1e3, "/ float32": speed_up(timing, timings[FLOAT32])}
        | _quality(expected, answers[title])
        for title, timing in timings.items()
    }


def as_bfloat16(name: str) -> dict[str, Row]:
    """The model is cast, as a checkpoint in bfloat16 loads. Errors are from the float32 run of the same weights."""
    model, (calibration, held_out) = MODELS[name]()
    narrow = copy.deepcopy(model).bfloat16()
    model.load_state_dict(narrow.state_dict())

    def cast(inputs: Inputs) -> Inputs:
        return tuple(x.bfloat16() if x.is_floating_point() else x for x in inputs)

    def on_cast(module: Any) -> Prepared:
        return lambda inputs: partial(module, *cast(inputs))

    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, calibration[0], path := Path(folder, "model.onnx"))
        prepared = {
            FLOAT32: _calling(fxfusion.optimize(model, calibration[0])),
            "bfloat16": on_cast(fxfusion.optimize(narrow, cast(calibration[0]))),
            "eager bfloat16": on_cast(narrow),
            "OpenVINO bfloat16": int8_peers.openvino_bfloat16(path),
        }
    expected, timings = _answers(_calling(model), held_out[:8]), _timed(prepared, held_out[0])
    return {
        title: {
            "ms": timings[title].median * 1e3,
            "/ OpenVINO": speed_up(timings[title], timings["OpenVINO bfloat16"]),
            "error": _error(expected, _answers(each, held_out[:8])),
        }
        for title, each in prepared.items()
    }


ROWS = {name: partial(against_peers, name) for name in MODELS if name != "bert_base"} | {
    "pt2e": partial(pt2e)
}
ROWS |= {f"{name}_bfloat16": partial(as_bfloat16, name) for name in ("bert_base", "vit_base", "resnet50")}


def measure(row: str) -> dict[str, Row]:
    transformers.logging.set_verbosity_error()
    with torch.no_grad():
        found = ROWS[row]()
    return {
        title: {k: v.item() if torch.is_tensor(v) else v for k, v in each.items()}
        for title, each in found.items()
    }


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
def main(rows: tuple[str, ...]) -> None:
    results = {}
    for row in rows or ROWS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[row] = pool.submit(measure, row).result()
        table = [{row: title} | each for title, each in results[row].items()]
        click.echo(tabulate(table, "keys", "github", floatfmt=".5g") + "\n")
    for title, key in ((INT8, "/ float32"), (MATCHED, "/ faster int8 peer")):
        if ratios := [found[title][key] for found in results.values() if title in found]:
            click.echo(
                f"Geometric mean of {len(ratios)}, {title} {key}: {statistics.geometric_mean(ratios):.2f}"
            )


if __name__ == "__main__":
    main()
