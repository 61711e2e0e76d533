"""The commands. Each imports its work, and with it torch, only once its arguments have been read."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import click

from fxfusion.cli.console import OneLineGroup, progress
from fxfusion.cli.files import OutputFile
from fxfusion.cli.options import (
    html_option,
    json_option,
    model_options,
    pass_options,
    run_options,
    seconds_option,
    threads_option,
)

_MODELS = """\b
A MODEL is one of:
  model.pt2         an exported program
  file.py:factory   a function that returns a model, or (model, example_inputs)
  hf:NAME           a Hugging Face model, by its name or its folder
  timm:NAME         a timm model
  torchvision:NAME  a torchvision model; NAME.DEFAULT has pretrained weights
  cnn, transformer, mmoe   the embedded models"""


def _actions() -> Any:
    with progress("Starting PyTorch"):
        return importlib.import_module("fxfusion.cli.actions")


@click.group(cls=OneLineGroup, context_settings={"help_option_names": ["-h", "--help"]}, epilog=_MODELS)
@click.version_option(package_name="fxfusion", prog_name="fxfusion")
def main() -> None:
    """Checked graph rewriting for PyTorch models."""


@main.command("list")
@pass_options
@json_option
def list_passes(json_file: Path | None, **given: Any) -> None:
    """List the passes in the order in which they run."""
    _actions().list_passes(given, json_file)


@main.command(epilog=_MODELS)
@click.argument("model")
@click.option(
    "-o",
    "--output",
    type=OutputFile(".pt2", ".pt", ".pth"),
    help="Save the result: .pt2 is a portable exported program, .pt is for torch.load.",
)
@click.option("--library", metavar="FOLDER", help="Write a C library that needs no torch, into a new folder.")
@click.option("--cpu", metavar="LEVEL", help="What --library is for, such as x86-64-v3. Default: native.")
@model_options
@pass_options
@run_options
@json_option
@html_option
def optimize(
    model: str, output: Path | None, json_file: Path | None, html_file: Path | None, **given: Any
) -> None:
    """Run the passes on MODEL and print the report."""
    if given["cpu"] is not None and given["library"] is None:
        raise click.UsageError("--cpu needs --library.")
    if given["library"] is not None:
        if given["target"] not in (None, "codegen") or (output and output.suffix.lower() == ".pt2"):
            raise click.UsageError(
                "--library needs the target codegen, so it takes no other and no .pt2 output."
            )
        given["target"] = "codegen"
    if output and output.suffix.lower() == ".pt2":
        if given["target"] not in (None, "portable"):
            raise click.UsageError(
                f"A .pt2 file holds a portable program. For --target {given['target']}, name the output .pt."
            )
        given["target"] = "portable"
    _actions().optimize(model, given, output, json_file, html_file)


@main.command(epilog=_MODELS)
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@model_options
@pass_options
@run_options
@seconds_option(2.0)
@click.option(
    "--generate",
    type=click.IntRange(min=2),
    metavar="N",
    help="Time generate() for N tokens, with the KV cache.",
)
@threads_option
@json_option
@html_option
def bench(models: tuple[str, ...], json_file: Path | None, html_file: Path | None, **given: Any) -> None:
    """Time each MODEL against its optimised form.

    Without a MODEL, runs the three embedded ones, which need no download.
    """
    if html_file and len(models) != 1:
        raise click.UsageError("--html writes the report of one model, so name exactly one.")
    if given["inputs"] and not models:
        raise click.UsageError("--input needs a MODEL.")
    if given["generate"] and (not models or html_file or given["dynamic"]):
        raise click.UsageError(
            "--generate needs a MODEL, such as hf:NAME, and takes neither --html nor --dynamic."
        )
    _actions().bench(models, given, json_file, html_file)


@main.command(epilog=_MODELS)
@click.argument("model")
@model_options
@pass_options
@run_options
@seconds_option(1.0)
@threads_option
@click.option(
    "--top", type=click.IntRange(min=1), default=15, metavar="N", help="Rows in each table. Default: 15."
)
@click.option("--patterns", is_flag=True, help="Print a pass for each chain, ready to paste.")
@json_option
def profile(model: str, json_file: Path | None, **given: Any) -> None:
    """Time each kernel or op of the optimised MODEL."""
    _actions().profile(model, given, json_file)


@main.command(epilog=_MODELS)
@click.argument("pass_name", metavar="PASS")
@click.argument("model")
@model_options
@pass_options
@run_options
@json_option
def explain(pass_name: str, model: str, json_file: Path | None, **given: Any) -> None:
    """Say where PASS nearly matched MODEL, and what differed."""
    _actions().explain(pass_name, model, given, json_file)
