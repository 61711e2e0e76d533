"""What each command does, given its options by name."""

from __future__ import annotations

import dataclasses
import inspect
import json
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import torch
from tabulate import tabulate
from torch.export import Dim

from fxfusion.accelerating import explaining
from fxfusion.benchmarking import profiling
from fxfusion.benchmarking.measure import Benchmark, benchmark
from fxfusion.benchmarking.models import EMBEDDED
from fxfusion.budget.inputs import as_call
from fxfusion.capturing.exporting import export_module
from fxfusion.capturing.inputs import Leaf
from fxfusion.capturing.size_one import widened
from fxfusion.cli import examples, generating
from fxfusion.cli.console import progress
from fxfusion.cli.files import STDOUT, replacing, unwinding_on_stop, write_text
from fxfusion.cli.sources import Workload, load_model
from fxfusion.driver.runner import PassRunner
from fxfusion.errors import ConfigError, FxFusionError, first_line
from fxfusion.pipeline.loading import load_configured_passes, load_passes
from fxfusion.pipeline.registry import lookup, registered_passes
from fxfusion.pipeline.switches import read_switches
from fxfusion.pipeline.target_registry import registered_targets
from fxfusion.support.paths import shown
from fxfusion.support.torch_internals import pytree
from fxfusion.targets.codegen.library.instruction_sets import check_cpu
from fxfusion.targets.codegen.library.writing import free_folder, write_library

JSON_VERSION = 1
SUMMARY_WIDTH = 70
Given = dict[str, Any]


def list_passes(given: Given, json_file: Path | None) -> None:
    entries = [
        {
            "name": info.name,
            "stage": info.stage.name,
            "skipped": skipped,
            "summary": " ".join(inspect.cleandoc(info.cls.__doc__ or "").partition("\n\n")[0].split()),
        }
        for info, skipped in PassRunner(**_settings(given)).schedule(frozen=given["freeze"] is not False)
    ]
    rows = [
        (e["name"], e["stage"], e["skipped"] or "on", textwrap.shorten(str(e["summary"]), SUMMARY_WIDTH))
        for e in entries
    ]
    _print(tabulate(rows, ("pass", "stage", "state", "summary"), disable_numparse=True), json_file)
    _write_json(json_file, {"passes": entries})


def optimize(
    source: str, given: Given, output: Path | None, json_file: Path | None, html_file: Path | None
) -> None:
    runner, library = PassRunner(**_settings(given)), given["library"]
    cpu = "native" if given["cpu"] is None else given["cpu"]
    if library is not None:  # before the long work
        check_cpu(cpu)
        free_folder(library)
    workload = _prepare(source, given)
    with progress(f"Optimising {source}"), examples.named_on_failure(workload):
        result = runner.run(workload.model, workload.args, workload.kwargs, workload.dynamic_shapes)
    result.report.notes += [workload.note] if workload.note else []
    if library:
        with progress(f"Writing {shown(library)}"), unwinding_on_stop():
            write_library(result.module, library, cpu)
    if output:
        with progress(f"Saving {output}"):
            _save(result.module, workload, output)
    if html_file:
        write_text(html_file, result.report.to_html())
    if json_file:
        write_text(json_file, result.report.to_json())
    paths = " and ".join(shown(path) for path in (output, library) if path)
    saved = f"Saved {paths}." if paths else "Nothing was saved; -o FILE or --library FOLDER does that."
    _print(f"{result.report}\n{saved}", json_file)


def bench(sources: Sequence[str], given: Given, json_file: Path | None, html_file: Path | None) -> None:
    settings = _settings(given)
    if given["threads"]:
        torch.set_num_threads(given["threads"])
    if given["generate"]:
        _bench_generation(sources, given, settings, json_file)
        return
    results: dict[str, Benchmark] = {}
    for source in dict.fromkeys(sources or EMBEDDED):
        workload = _prepare(source, given)
        with progress(f"Optimising and timing {source}"), examples.named_on_failure(workload):
            result = results[source] = benchmark(
                workload.model,
                workload.args,
                workload.kwargs,
                workload.dynamic_shapes,
                seconds=given["seconds"],
                **settings,
            )
        result.report.notes += [workload.note] if workload.note else []
        _print(f"== {source} ==\n{result}\n", json_file)
        if html_file:
            write_text(html_file, result.report.to_html())
    if len(results) > 1:
        _print(_summary(results), json_file)
    if json_file:
        _write_json(json_file, {"models": [_measured(source, result) for source, result in results.items()]})
    _check_agreement(results)


def _bench_generation(sources: Sequence[str], given: Given, settings: Given, json_file: Path | None) -> None:
    results = {}
    for source in dict.fromkeys(sources):
        workload = _prepare(source, given)
        results[source] = generating.measure(source, workload, given, settings)
        _print(
            "\n".join(filter(None, [f"== {source} ==", str(results[source]), workload.note])) + "\n",
            json_file,
        )
    _write_json(json_file, {"models": [generating.as_json(*each) for each in results.items()]})
    _check_agreement(results)


def _check_agreement(results: dict[str, Any]) -> None:
    for source, result in results.items():
        if result.mismatch:
            raise FxFusionError(
                f"The outputs of {source} disagree: {result.mismatch}. --verify finds the pass."
            )


def profile(source: str, given: Given, json_file: Path | None) -> None:
    settings = _settings(given)
    if given["threads"]:
        torch.set_num_threads(given["threads"])
    workload = _prepare(source, given)
    subject = workload.model, workload.args, workload.kwargs, workload.dynamic_shapes
    with progress(f"Optimising and timing {source}"), examples.named_on_failure(workload):
        result = profiling.profile(*subject, seconds=given["seconds"], **settings)
    patterns = [f"\n\n{chain.pattern}" for chain in result.chains[: given["top"]]] * given["patterns"]
    _print("\n".join(filter(None, [result.table(given["top"]), workload.note, *patterns])), json_file)
    _write_json(json_file, {"model": source, "seconds": result.seconds, **dataclasses.asdict(result)})


def explain(pass_name: str, source: str, given: Given, json_file: Path | None) -> None:
    settings = _settings(given)
    lookup(pass_name, registered_passes())
    workload = _prepare(source, given)
    with progress(f"Searching {source}"), examples.named_on_failure(workload):
        explanation = explaining.explain(
            pass_name, workload.model, workload.args, workload.kwargs, workload.dynamic_shapes, **settings
        )
    _print(str(explanation), json_file)
    found = {
        "pass": explanation.pass_name,
        "notes": explanation.notes,
        "rewrites": [{"node": each.node, "source": each.source} for each in explanation.rewrites],
        "misses": [{"node": each.node, "source": each.source, "reason": each.reason} for each in explanation],
    }
    _write_json(json_file, found)


def _settings(given: Given) -> dict[str, Any]:
    """The keywords for PassRunner, checked before any model is loaded."""
    for path in given["pass_path"]:
        count = len(registered_passes())
        with progress(f"Loading {path}"):
            names = load_passes(path)
        place = Path(path).expanduser().resolve()
        files = [info.file for info in registered_targets().values() if info.file]
        has_target = any(file.is_relative_to(place) for file in files)
        if not (names or has_target) and len(registered_passes()) == count:
            raise ConfigError(f"{path} defines no pass. A pass has @REG_FUSION_PASS or @REG_DECOMPOSE_PASS.")
    load_configured_passes()
    if given["target"] is not None and given["target"] not in (targets := registered_targets()):
        problem = f"{given['target']!r} is not one of {', '.join(map(repr, targets))}."
        raise click.BadParameter(problem, param_hint="'--target'")
    known = registered_passes()
    on, off = (
        read_switches(dict.fromkeys(given[flag], flag == "enable"), known, f"--{flag}")
        for flag in ("enable", "disable")
    )
    if both := sorted(on.keys() & off.keys()):
        raise ConfigError(f"{both[0]} is given to both --enable and --disable")
    from_file = read_switches(given["switches"], known)
    plain = "freeze", "verify", "tune", "max_rewrites", "dump_dir", "precision", "max_error"
    settings: dict[str, Any] = {key: given[key] for key in plain if given.get(key) is not None}
    if given.get("calibration"):
        settings["calibration"] = given["calibration"] = examples.read_calibration_file(given["calibration"])
    settings |= {
        "switches": from_file | on | off,
        "target": given["target"],
        "options": dict(given.get("options", ())),
    }
    PassRunner(**settings)
    return settings


def _prepare(source: str, given: Given) -> Workload:
    torch.manual_seed(0)  # the same command gives the same inputs and random weights
    with progress(f"Loading {source}"):
        workload = load_model(source, given["random_weights"], generates=bool(given.get("generate")))
    if given.get("calibration") and not given["inputs"]:
        workload.args, workload.kwargs = as_call(given["calibration"][0])
    if given["dtype"]:
        examples.convert(workload, given["dtype"])
    if given["inputs"]:
        examples.set_inputs(workload, given["inputs"])
    examples.check_complete(workload)
    if given["dynamic"]:
        examples.set_dynamic(workload, given["dynamic"])
    return workload


def _save(module: Any, workload: Workload, output: Path) -> None:
    is_program = output.suffix.lower() == ".pt2"
    saved = _exported(module, workload) if is_program else module
    with replacing(output) as draft:
        try:
            (torch.export.save if is_program else torch.save)(saved, draft)
        except Exception as error:
            raise FxFusionError(
                f"The result cannot be saved as {shown(output)}: {first_line(error)}"
            ) from error


def _exported(module: Any, workload: Workload) -> torch.export.ExportedProgram:
    """Dynamic in the axes in which the module is, whether --dynamic or an exported program made them so."""
    bound = module.interface.signature.bind(*workload.args, **workload.kwargs)
    bound.apply_defaults()
    flat = module.interface.flatten(list(bound.arguments.values()))
    wider, marked = {}, {}
    for example, check in zip(flat, module.interface.checks):
        sizes = enumerate(getattr(check, "shape", ()))
        if dims := {axis: Dim.DYNAMIC for axis, size in sizes if isinstance(size, str)}:
            wider[id(example)] = widened(Leaf(check.label, example, dims))
            marked[wider[id(example)]] = dims
    args, kwargs = pytree.tree_map(lambda x: wider.get(id(x), x), (workload.args, workload.kwargs))
    dims = examples.shapes_for(Workload(module, args, kwargs), marked)
    return export_module(module, args, kwargs, dims, frozen=False)


def _summary(results: dict[str, Benchmark]) -> str:
    rows = [
        (
            source,
            result.original.median * 1e3,
            result.optimized.median * 1e3,
            f"{result.speedup:.2f}x",
            f"{result.report.nodes_before} -> {result.report.nodes_after}",
            result.largest_error,
        )
        for source, result in results.items()
    ]
    headers = "model", "original ms", "optimized ms", "speed-up", "nodes", "largest error"
    return tabulate(rows, headers, floatfmt=("", ".3f", ".3f", "", "", ".1e"))


def _measured(source: str, result: Benchmark) -> dict[str, Any]:
    return {
        "model": source,
        "speedup": result.speedup,
        "original": dataclasses.asdict(result.original),
        "optimized": dataclasses.asdict(result.optimized),
        "largest_error": min(result.largest_error, sys.float_info.max),  # JSON has no infinity
        "mismatch": result.mismatch,
        "optimize_seconds": result.optimize_seconds,
        "threads": result.threads,
        "report": json.loads(result.report.to_json()),
    }


def _print(text: str, json_file: Path | None) -> None:
    if json_file != STDOUT:
        write_text(STDOUT, text)


def _write_json(json_file: Path | None, content: dict[str, Any]) -> None:
    if json_file:
        write_text(json_file, json.dumps({"version": JSON_VERSION, **content}, indent=2))
