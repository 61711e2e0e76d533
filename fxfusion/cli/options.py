"""The options that several commands share, and how their text is read."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

from fxfusion.cli.files import OutputFile
from fxfusion.errors import brief

FLOAT_DTYPES = ("float32", "float64", "bfloat16", "float16")
DTYPES = (*FLOAT_DTYPES, "int64", "int32", "int16", "int8", "uint8", "bool")
Decorator = Callable[[Any], Any]


class InputSpec(NamedTuple):
    name: str | None
    shape: tuple[int, ...]
    dtype: str | None


class DynamicAxis(NamedTuple):
    name: str | None
    axis: int


def read_input(text: str) -> InputSpec:
    found = re.fullmatch(
        r"(?:(\w+)=)?[\[(]?((?:\d+[x,])*\d*)[\])]?(?::(?:torch\.)?(\w+))?", _squeezed(text), re.I
    )
    if not found or not text.strip():
        raise ValueError(
            f"{brief(text)} is not [NAME=]SHAPE[:DTYPE], such as 1x3x224x224 or input_ids=1x64:int64"
        )
    name, sizes, dtype = found.groups()
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"the dtype must be one of {', '.join(DTYPES)}, not {brief(dtype)}")
    return InputSpec(name, tuple(map(int, re.findall(r"\d+", sizes))), dtype)


def _squeezed(text: str) -> str:
    """Spaces may stand around a separator, but never in place of one."""
    return re.sub(r"\s*([x,=:])\s*", r"\1", text.strip())


def read_axis(text: str) -> DynamicAxis:
    found = re.fullmatch(r"(?:(\w+)[:=])?(-?\d+)", text.strip())
    if not found:
        raise ValueError(f"{brief(text)} is not [NAME:]AXIS, such as 0 or input_ids:1")
    return DynamicAxis(found[1], int(found[2]))


def read_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError(f"{brief(text)} is not KEY=VALUE")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value
    except RecursionError:
        raise ValueError(f"the value of {brief(key)} is nested too deeply") from None


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _repeated(*names: str, metavar: str, help: str, type: Any = str) -> Decorator:
    return click.option(*names, multiple=True, metavar=metavar, type=type, help=f"{help} Repeatable.")


model_options = _together(
    _repeated(
        "-i",
        "--input",
        "inputs",
        type=read_input,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="A random example input, such as 1x3x224x224 or input_ids=1x64:int64.",
    ),
    _repeated(
        "--dynamic",
        type=read_axis,
        metavar="[NAME:]AXIS",
        help="An axis whose size may vary, in one input or in all.",
    ),
    click.option(
        "--dtype", type=click.Choice(FLOAT_DTYPES), help="Convert the model and its inputs to this."
    ),
    click.option(
        "--random-weights", is_flag=True, help="Build an hf: or timm: model without its checkpoint."
    ),
)

pass_options = _together(
    _repeated("--pass-path", metavar="PATH", help="A file or a folder of passes to load."),
    _repeated("--enable", metavar="PASS", help="Switch on a pass, or ALL."),
    _repeated("--disable", metavar="PASS", help="Switch off a pass, or ALL."),
    click.option("--switches", metavar="FILE", help="A switch file. --enable and --disable override it."),
    click.option(
        "--target",
        metavar="NAME",
        help="What to lower the graph for: portable, native, codegen, inductor, onnxruntime, auto or a plug-in's. "
        "Default: codegen (native without a C compiler), or portable for a .pt2 output.",
    ),
    click.option(
        "--freeze/--no-freeze", default=None, help="Whether weights are constants. Default: they are."
    ),
)

run_options = _together(
    _repeated(
        "--option",
        "options",
        type=read_option,
        metavar="KEY=VALUE",
        help="An entry of self.context.options. VALUE is JSON, or else text.",
    ),
    click.option(
        "--verify/--no-verify",
        default=None,
        help="Check every rewrite, and the result on other values and sizes too; or check nothing. "
        "Default: check your own passes, and the result on the example inputs.",
    ),
    click.option("--tune", is_flag=True, help="Keep an optional rewrite only where it measures faster."),
    click.option(
        "--precision",
        metavar="NAME",
        help="int8, int4 or bfloat16, for the layers that the error budget allows.",
    ),
    click.option(
        "--calibration",
        metavar="FILE",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="Real inputs on which to measure the error: a list that torch.save wrote. Default: the example.",
    ),
    click.option(
        "--max-error",
        type=float,
        metavar="SHARE",
        help="Of each output's L2 norm. Default: 0.05, or 0.25 for int4.",
    ),
    click.option("--max-rewrites", type=click.IntRange(min=0), metavar="N", help="Stop after N rewrites."),
    click.option(
        "--dump-dir",
        type=click.Path(file_okay=False, path_type=Path),
        help="Write the graph here after each pass that changes it.",
    ),
)

threads_option = click.option(
    "--threads", type=click.IntRange(min=1), metavar="N", help="How many threads PyTorch uses."
)


def seconds_option(default: float) -> Decorator:
    help = f"How long to time each model. Default: {default:g}."
    return click.option("--seconds", type=click.FloatRange(min=0), default=default, metavar="S", help=help)


json_option = click.option(
    "--json",
    "json_file",
    type=OutputFile(".json", allow_stdout=True),
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write the result as JSON. Without FILE, print it in place of the tables.",
)

html_option = click.option(
    "--html", "html_file", type=OutputFile(".html", ".htm"), help="Write the report as one HTML page."
)
