"""Checks what the portable target leaves of pretrained transformers that write their attention out.

No softmax, written-out norm or GELU may be left, each self-attention must take its queries, keys and values
from one matmul, and the result must agree with eager, with static shapes and with a dynamic batch and length.

python -m benchmarks.transformer_structure [minilm distilgpt2 t5 vit smollm2]
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import click
import torch
import transformers
from tabulate import tabulate
from torch import fx, nn

import fxfusion
from benchmarks.architectures import Inputs, images, text, text_pairs
from benchmarks.sweep import disagreement
from fxfusion.ir.ops import op_name

_MATMULS = {"linear", "matmul", "addmm", "baddbmm"}
_NORM_PARTS = {"rsqrt", "sqrt", "var", "var_mean", "mean"}


def _pixels(batch: int, length: int) -> Inputs:
    return images(batch, 224, "pixel_values")


PRETRAINED: dict[str, tuple[str, Callable[[int, int], Inputs]]] = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", text),
    "distilgpt2": ("distilbert/distilgpt2", text),
    "t5": ("google-t5/t5-small", text_pairs),
    "vit": ("google/vit-base-patch16-224", _pixels),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", text),
}


@dataclass
class Structure:
    attentions: int
    merged_qkv: int
    softmaxes: int = 0
    norm_parts: int = 0
    gelu_parts: int = 0


def structure_of(module: fx.GraphModule) -> Structure:
    calls = [(op_name(node), node) for node in module.graph.nodes if node.op == "call_function"]
    attentions = [node for op, node in calls if op == "scaled_dot_product_attention"]
    # A pooler's tanh is no part of a GELU, whose tanh has 1 added to it.
    gelus = [node for op, node in calls if op in ("erf", "tanh") and "add" in map(op_name, node.users)]
    return Structure(
        attentions=len(attentions),
        merged_qkv=sum(map(_has_one_projection, attentions)),
        softmaxes=sum(op == "softmax" for op, _ in calls),
        norm_parts=sum(op in _NORM_PARTS for op, _ in calls),
        gelu_parts=len(gelus),
    )


def _has_one_projection(attention: fx.Node) -> bool:
    """Queries and keys may read another matmul too: the one that gives the angles of a rotary embedding."""
    queries, keys, values = map(_nearest_matmuls, attention.args[:3])
    return len(values) == 1 and values <= queries & keys


def _nearest_matmuls(start: Any) -> set[fx.Node]:
    seen, pending = set(), [start]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [] if op_name(node) in _MATMULS else node.all_input_nodes
    return {node for node in seen if op_name(node) in _MATMULS}


def wanted_structure(config: Any) -> Structure:
    """Each decoder layer of an encoder-decoder has a self-attention and a cross-attention."""
    decoder_layers = config.num_decoder_layers if config.is_encoder_decoder else 0
    self_attentions = config.num_hidden_layers + decoder_layers
    return Structure(attentions=self_attentions + decoder_layers, merged_qkv=self_attentions)


def optimized(model: nn.Module, example: Inputs, dynamic: bool) -> fx.GraphModule:
    def dims(name: str) -> dict[int, Any]:
        batch = torch.export.Dim("batch", min=1, max=64)
        length = torch.export.Dim("target" if name.startswith("decoder") else "length", min=2, max=256)
        return {0: batch} if name == "pixel_values" else {0: batch, 1: length}

    shapes = {name: dims(name) for name in example} if dynamic else None
    return fxfusion.optimize(model, (), example, shapes, target="portable")


def _check(name: str) -> list[dict[str, Any]]:
    repository, inputs = PRETRAINED[name]
    config = transformers.AutoConfig.from_pretrained(repository)
    config.use_cache = False
    model = transformers.AutoModel.from_pretrained(
        repository, config=config, attn_implementation="eager", dtype=torch.float32
    ).eval()
    rows = []
    for shapes, sizes in {"static": [(2, 12)], "dynamic": [(2, 12), (1, 5), (3, 20)]}.items():
        module = optimized(model, inputs(2, 12), shapes == "dynamic")
        found, wanted = structure_of(module), wanted_structure(config)
        errors, problems = zip(*(disagreement(model, module, inputs(*size)) for size in sizes))
        problem = next(filter(None, problems), None if found == wanted else f"wanted {wanted}")
        error = None if None in errors else max(errors)
        rows.append(
            {"model": name, "shapes": shapes, **asdict(found), "error": error, "result": problem or "ok"}
        )
    return rows


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(PRETRAINED)))
def main(names: tuple[str, ...]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    rows = [row for name in names or PRETRAINED for row in _check(name)]
    click.echo(tabulate(rows, "keys", floatfmt=".0e"))
    sys.exit(0 if all(row["result"] == "ok" for row in rows) else 1)


if __name__ == "__main__":
    main()
