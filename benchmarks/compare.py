"""Compares eager, TorchScript, Inductor, ONNX Runtime and each fxfusion target: ``python -m benchmarks.compare``."""

from __future__ import annotations

import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import torch
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.measuring import measure
from benchmarks.models import MAIN, MODELS
from benchmarks.peers import CONTENDERS

Results = dict[str, dict[str, Any]]
# The contender, and the one that it is measured against.
HEADLINES = [("native", "eager"), ("native", "TorchScript"), ("native", "Inductor"), ("auto", "ONNX Runtime")]


def _measure_apart(name: str, *settings: Any) -> dict[str, Any]:
    """In a new process with an empty Inductor cache, so that the peer's compile time is cold."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure, name, *settings).result()


def speed_up(result: dict[str, Any], contender: str, baseline: str) -> float | None:
    return result["contenders"].get(contender, {}).get("speed_up_over", {}).get(baseline)


def _table(results: Results, title: str, cell: Callable[[dict[str, Any]], str]) -> str:
    names = list(dict.fromkeys(name for result in results.values() for name in result["contenders"]))
    rows = [
        [
            model,
            *("failed" if "failed" in (row := result["contenders"][name]) else cell(row) for name in names),
        ]
        for model, result in results.items()
    ]
    return f"{title}\n\n{tabulate(rows, ['model', *names], 'github', disable_numparse=True)}"


def _headlines(results: Results) -> str:
    rows: list[list[Any]] = [
        [
            model,
            *(speed_up(result, *pair) for pair in HEADLINES),
            result.get("weight_ratio"),
            result.get("batch_norms"),
        ]
        for model, result in results.items()
    ]
    columns = list(zip(*(row[1:-2] for row in rows if row[0] in MAIN)))
    means = [statistics.geometric_mean(column) if all(column) else None for column in columns]
    rows.append([f"geometric mean of {len(columns[0]) if columns else 0}", *means, None, None])
    headers = [
        "model",
        *(f"{own} / {other}" for own, other in HEADLINES),
        "native's weight bytes / the model's",
        "BatchNorms left",
    ]
    return f"Speed-up\n\n{tabulate(rows, headers, 'github', floatfmt='.2f')}"


def tables(results: Results) -> str:
    shares = [
        [
            model,
            ", ".join(
                f"{name} {share:.0%}" for name, share in result["shares"].items() if abs(share) >= 0.03
            ),
        ]
        for model, result in results.items()
        if "shares" in result
    ]
    parts = [
        _headlines(results),
        _table(
            results,
            "Latency in ms: median (interquartile range)",
            lambda r: f"{r['median_ms']:.4g} ({r['spread_ms']:.2g})",
        ),
        _table(results, "Preparation in s, to the end of the first call", lambda r: f"{r['prepare_s']:.1f}"),
        _table(results, "Peak memory in MB, added by preparing and running", lambda r: f"{r['peak_mb']:.0f}"),
        _table(
            results,
            "Largest error, over the largest magnitude of eager's answer",
            lambda r: f"{r['error']:.0e}",
        ),
    ]
    if shares:
        parts.append(
            f"Each pass's share of native's gain, from 3% up\n\n{tabulate(shares, ['model', 'shares'], 'github')}"
        )
    return "\n\n".join(parts) + "\n"


def chart(results: Results, path: Path) -> None:
    names = [
        name
        for name in CONTENDERS
        if name != "eager" and any(speed_up(r, name, "eager") for r in results.values())
    ]
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(names):
        places = [place + (index - (len(names) - 1) / 2) * 0.85 / len(names) for place in range(len(results))]
        heights = [speed_up(result, name, "eager") or 0 for result in results.values()]
        is_peer = name[0].isupper()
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


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--only", multiple=True, type=click.Choice(list(CONTENDERS)), help="Time these, and eager.")
@click.option("--seconds", default=5.0, show_default=True, help="Timing for each contender on each model.")
@click.option("--shares/--no-shares", default=True, help="Measure each pass's share of the gain.")
@click.option(
    "--out", default="build/compare", show_default=True, type=click.Path(file_okay=False, path_type=Path)
)
def main(models: tuple[str, ...], only: tuple[str, ...], seconds: float, shares: bool, out: Path) -> None:
    contenders = [name for name in CONTENDERS if not only or name in ("eager", *only)]
    results: Results = {}
    out.mkdir(parents=True, exist_ok=True)
    for model in models or MODELS:
        click.echo(f"measuring {model}", err=True)
        results[model] = _measure_apart(model, contenders, seconds, shares)
        record = {"torch": torch.__version__, "threads": torch.get_num_threads(), "models": results}
        (out / "results.json").write_text(json.dumps(record, indent=1))
    (out / "tables.md").write_text(tables(results))
    chart(results, out / "chart.png")
    click.echo(tables(results))


if __name__ == "__main__":
    main()
