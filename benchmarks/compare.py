"""Compares fxfusion's targets with other ways to run a model: ``python -m benchmarks.compare``."""

from __future__ import annotations

import json
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import torch
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.measuring import EXPORT, measure
from benchmarks.models import MAIN, MODELS
from benchmarks.peers import CONTENDERS, DYNAMIC, NO_WINOGRAD, PEERS, PUBLISHED

Result = dict[str, Any]
Results = dict[str, Result]
VARIANTS = (DYNAMIC, NO_WINOGRAD)  # these find codegen's kernels compiled and its weights packed


def _measure_apart(name: str, contenders: list[str], seconds: float) -> Result:
    """In a new process, forked from one that has done nothing but import the libraries of the models."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.models", "matplotlib.figure"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure, name, contenders, seconds, Path(folder)).result()


def figure_of(result: Result, contender: str, key: str) -> Any:
    return result["contenders"].get(contender, {}).get(key)


def speed_up(result: Result, contender: str, baseline: str) -> float | None:
    return (figure_of(result, contender, "speed_up_over") or {}).get(baseline)


def fastest_peer(result: Result) -> str:
    """The one over which codegen gains least."""
    gains = {peer: gain for peer in PEERS if (gain := speed_up(result, "codegen", peer))}
    return min(gains, key=gains.__getitem__, default="")


def _cold_time_over_inductors(result: Result) -> float | None:
    own, other = (figure_of(result, name, "prepare_s") for name in ("codegen", "Inductor"))
    return own and other and own / other


def _weights_without_winograd(result: Result) -> float | None:
    contender = NO_WINOGRAD if figure_of(result, "codegen", "uses_winograd") else "codegen"
    return figure_of(result, contender, "weight_ratio")


def _summary(results: Results, title: str, columns: dict[str, Callable[[Result], Any]]) -> str:
    """The main models, the geometric mean of each column of numbers, and then the other models."""
    rows = {model: [cell(result) for cell in columns.values()] for model, result in results.items()}
    main = {model: row for model, row in rows.items() if model in MAIN}
    means = [
        statistics.geometric_mean(column) if all(isinstance(x, float) for x in column) else None
        for column in zip(*main.values())
    ]
    rows = main | ({f"**geometric mean of {len(main)}**": means} if main else {}) | rows
    return _markdown(title, ["model", *columns], [[name, *map(_text, row)] for name, row in rows.items()])


def _text(cell: Any) -> str:
    return f"{cell:.2f}" if isinstance(cell, float) else cell or ""


def _markdown(title: str, headers: list[str], rows: list[list[str]]) -> str:
    return f"### {title}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}"


def _each_contender(results: Results, title: str, form: str, names: Sequence[str]) -> str:
    def cell(row: dict[str, Any] | None) -> str:
        return "" if row is None else "failed" if "failed" in row else form.format(**row)

    names = [name for name in names if any(name in result["contenders"] for result in results.values())]
    rows = [
        [model, *(cell(result["contenders"].get(name)) for name in names)]
        for model, result in results.items()
    ]
    return _markdown(title, ["model", *names], rows)


def tables(results: Results) -> str:
    speed: dict[str, Callable[[Result], Any]] = {
        "codegen / eager": lambda r: speed_up(r, "codegen", "eager"),
        "codegen / ONNX Runtime": lambda r: speed_up(r, "codegen", "ONNX Runtime"),
        "codegen / fastest peer": lambda r: speed_up(r, "codegen", fastest_peer(r)),
        "fastest peer": fastest_peer,
        "codegen, dynamic / static": lambda r: speed_up(r, DYNAMIC, "codegen"),
        "native / eager": lambda r: speed_up(r, "native", "eager"),
        "native / Inductor": lambda r: speed_up(r, "native", "Inductor"),
    }
    peak: dict[str, Callable[[Result], Any]] = {
        "GFLOP in a call": lambda r: f"{r['gflop']:.3g}",
        "peak GFLOP/s": lambda r: f"{r['peak_gflops']:.0f}",
        "codegen": lambda r: figure_of(r, "codegen", "share_of_peak"),
        NO_WINOGRAD: lambda r: figure_of(r, NO_WINOGRAD, "share_of_peak"),
        "fastest peer": lambda r: figure_of(r, fastest_peer(r), "share_of_peak"),
    }
    costs: dict[str, Callable[[Result], Any]] = {
        "codegen's cold time / Inductor's": _cold_time_over_inductors,
        "codegen's weight bytes / the model's": lambda r: figure_of(r, "codegen", "weight_ratio"),
        "without Winograd": _weights_without_winograd,
        "native's weight bytes / the model's": lambda r: figure_of(r, "native", "weight_ratio"),
    }
    prepared = [name for name in CONTENDERS if name not in VARIANTS]
    prepared.insert(prepared.index("ONNX Runtime"), EXPORT)
    latency, error = "{median_ms:.4g} ({spread_ms:.2g})", "{error:.0e}"
    parts = [
        _summary(results, "Speed-up", speed),
        _summary(results, "Share of the FMA peak", peak),
        _summary(results, "Preparation and weights", costs),
        _each_contender(results, "Latency in ms: median (interquartile range)", latency, [*CONTENDERS]),
        _each_contender(
            results, "Preparation in s, to the end of the first call", "{prepare_s:.1f}", prepared
        ),
        _each_contender(results, "Peak memory in MB, added by preparing", "{peak_mb:.0f}", prepared),
        _each_contender(
            results, "Largest error, over the largest magnitude of eager's answer", error, [*CONTENDERS][1:]
        ),
    ]
    return "\n\n".join(parts) + "\n"


def chart(results: Results, path: Path) -> None:
    names = [
        name
        for name in CONTENDERS
        if name not in ("eager", *VARIANTS) and any(speed_up(r, name, "eager") for r in results.values())
    ]
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(names):
        places = [place + (index - (len(names) - 1) / 2) * 0.85 / len(names) for place in range(len(results))]
        heights = [speed_up(result, name, "eager") or 0 for result in results.values()]
        is_peer = name in PEERS
        axes.bar(
            places,
            heights,
            0.85 / len(names),
            label=name if is_peer else f"fxfusion {name}",
            hatch="//" * is_peer,
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), list(results), fontsize=9)
    axes.set_ylabel("speed-up over eager")
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def _progress(row: dict[str, Any]) -> str:
    return f"prepared in {row['prepare_s']:.1f} s" + (
        f", {row['median_ms']:.4g} ms" if "calls" in row else ""
    )


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--only", multiple=True, type=click.Choice(list(CONTENDERS)), help="Time these, and eager.")
@click.option("--seconds", default=2.0, show_default=True, help="Timing for each contender on each model.")
@click.option(
    "--out", default="build/compare", show_default=True, type=click.Path(file_okay=False, path_type=Path)
)
def main(models: tuple[str, ...], only: tuple[str, ...], seconds: float, out: Path) -> None:
    contenders = [name for name in CONTENDERS if name in ("eager", *(only or PUBLISHED))]
    results: Results = {}
    out.mkdir(parents=True, exist_ok=True)
    for model in models or MODELS:
        click.echo(f"measuring {model}", err=True)
        results[model] = _measure_apart(model, contenders, seconds)
        for name, row in results[model]["contenders"].items():
            click.echo(f"  {name}: {row.get('failed') or _progress(row)}", err=True)
        record = {"torch": torch.__version__, "threads": torch.get_num_threads(), "models": results}
        (out / "results.json").write_text(json.dumps(record, indent=1))
        (out / "tables.md").write_text(tables(results))
    chart(results, out / "chart.png")
    click.echo(tables(results))


if __name__ == "__main__":
    main()
