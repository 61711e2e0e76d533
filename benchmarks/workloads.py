"""Measures ``fxfusion.accelerate`` on whole workloads against eager: ``python -m benchmarks.workloads [ROW]...``.

Each row runs in a new process with an empty cache of compiled code. The pretrained models are downloaded.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import psutil
import torch
from tabulate import tabulate

import fxfusion
from benchmarks import workload_models as models
from fxfusion.benchmarking.generation import benchmark_generation
from fxfusion.support.comparison import difference
from fxfusion.support.garbage_collection import release_memory
from fxfusion.support.timing import speed_up, time_interleaved

TOKENS = 32
SECONDS = 2.0


class Figure(NamedTuple):
    what: str
    value: float | bool
    least: float | None = None  # the goal; one without a bound that is a truth must be true
    most: float | None = None

    @property
    def goal(self) -> str:
        return (
            f">= {self.least}" if self.least is not None else "" if self.most is None else f"<= {self.most}"
        )

    @property
    def is_met(self) -> bool:
        if isinstance(self.value, bool):
            return self.value
        return (self.least is None or self.value >= self.least) and (
            self.most is None or self.value <= self.most
        )


Figures = Iterator[Figure]


def _graphs(fast: torch.nn.Module) -> int:
    return len(fxfusion.acceleration_report(fast).graphs)


def _resident_bytes() -> int:
    release_memory()
    return int(psutil.Process().memory_info().rss)


def _race(what: str, eager: Callable[[], Any], fast: Callable[[], Any], least: float) -> Figures:
    fast()  # builds what the calls need
    yield Figure(f"{what}: agrees", difference(eager(), fast()) is None)
    timings = time_interleaved({"eager": eager, "fast": fast}, SECONDS)
    yield from (Figure(f"{what}: {name} ms", timing.median * 1e3) for name, timing in timings.items())
    yield Figure(f"{what}: speed-up", speed_up(timings["fast"], timings["eager"]), least)


def _decoding(result: Any, least: float) -> Figures:
    yield Figure("eager's greedy tokens", result.same_tokens)
    for name, timing in (("eager", result.original), ("fast", result.optimized)):
        yield Figure(f"{name} tokens/s", timing.tokens_per_second)
        yield Figure(f"{name} first token ms", timing.first_token.median * 1e3)
    yield Figure("decoding speed-up", result.speedup, least)


def generation(load: Callable[[], Any], target: str) -> Figures:
    model, inputs = load()
    result = benchmark_generation(model, inputs, TOKENS, SECONDS, target=target, progress=False)
    yield from _decoding(result, 2.0)
    yield Figure("first answer s", result.first_answer_seconds)


def smollm2(target: str) -> Figures:
    model, prompt = models.language_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model.generate(**prompt(1), max_new_tokens=2)  # so that every weight is resident
    before, weights = _resident_bytes(), sum(p.nbytes for p in model.parameters())
    result = benchmark_generation(model, prompt(1), TOKENS, SECONDS, target=target, progress=False)
    yield from _decoding(result, 3.5)
    yield Figure("first answer s", result.first_answer_seconds, most=30)
    fast, answer = result.model, {"max_new_tokens": 4, "do_sample": False}
    built = _graphs(fast)
    others = [prompt(1, 3), prompt(2, 1), prompt(4, 2)]
    same = [torch.equal(fast.generate(**x, **answer), model.generate(**x, **answer)) for x in others]
    yield Figure("other lengths and padded batches: eager's tokens", all(same))
    yield Figure("graphs built for them", _graphs(fast) - built, most=0)
    del model
    yield Figure(
        "memory added / weights, without the original", (_resident_bytes() - before) / weights, most=1.2
    )


def _sentences(eager: Callable[..., Any], fast: Callable[..., Any]) -> Figures:
    for what, size, least in (("single sentences", 1, 2.2), ("batches of 16", 16, 1.4)):
        texts = models.SENTENCES * (1 if size == 1 else 4)
        groups = [texts[start : start + size] for start in range(0, len(texts), size)]
        runs = [lambda each=each, groups=groups: [*map(each, groups)] for each in (eager, fast)]
        yield from _race(what, runs[0], runs[1], least)


def sentence_transformer(target: str) -> Figures:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    fast = fxfusion.accelerate(model, target=target, progress=False)
    yield from _sentences(*(partial(each.encode, convert_to_tensor=True) for each in (model, fast)))


def threads(target: str) -> Figures:
    """The threads start on a model that has built nothing."""
    model, _ = models.lora_bert()
    fast = torch.no_grad()(fxfusion.accelerate(model, target=target, progress=False))
    inputs = [torch.randint(1000, 9000, (1 + n % 3, 1 + n % 17)) for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(fast, inputs)]
    yield Figure("four threads with mixed shapes: agree", difference([*map(model, inputs)], found) is None)


def classification(target: str) -> Figures:
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    eager, fast = (pipeline("text-classification", name, device="cpu") for _ in range(2))
    fast.model = fxfusion.accelerate(fast.model, target=target, progress=False)

    def scores(pipe: Any, texts: list[str]) -> Any:
        return [(each["label"], torch.tensor(each["score"])) for each in pipe(texts, batch_size=len(texts))]

    yield from _sentences(partial(scores, eager), partial(scores, fast))


def ssdlite(target: str) -> Figures:
    model, image = models.ssdlite()
    fast = fxfusion.accelerate(model, target=target, progress=False)
    yield from _race("an image", partial(model, [image]), partial(fast, [image]), 1.8)
    blank = [torch.zeros_like(image)]
    yield Figure("a blank image: agrees", difference(model(blank), fast(blank)) is None)


def calls(load: Callable[[], Any], target: str) -> Figures:
    model, inputs = load()
    fast = fxfusion.accelerate(model, target=target, progress=False)
    runs = [lambda each=each: [each(x) for x in inputs] for each in (model, fast)]
    yield from _race("mixed lengths", runs[0], runs[1], 1.0)


def diffusion(target: str) -> Figures:
    eager, fast = models.diffusion_pipeline(), models.diffusion_pipeline()
    fast.unet = fxfusion.accelerate(fast.unet, target=target, progress=False)
    fast.vqvae = fxfusion.accelerate(fast.vqvae, target=target, progress=False)

    def draw(pipe: Any) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.from_numpy(pipe(generator=generator, num_inference_steps=4, output_type="np").images)

    yield from _race("4 steps", partial(draw, eager), partial(draw, fast), 1.0)


ROWS: dict[str, Callable[[str], Figures]] = {
    "smollm2": smollm2,
    "distilgpt2": partial(generation, models.distilgpt2),
    "t5-small": partial(generation, models.t5_small),
    "whisper-tiny": partial(generation, models.whisper_tiny),
    "sentence-transformer": sentence_transformer,
    "classification": classification,
    "ssdlite": ssdlite,
    "lora": partial(calls, models.lora_bert),
    "diffusers": diffusion,
    "threads": threads,
    "lstm": partial(calls, models.lstm_tagger),
}


def measure(row: str, target: str) -> list[tuple[Any, ...]]:
    torch.manual_seed(0)
    with torch.no_grad():
        return [tuple(figure) for figure in ROWS[row](target)]


def _measure_apart(row: str, target: str) -> list[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(FXFUSION_CACHE_DIR=cache, TRANSFORMERS_VERBOSITY="error", TQDM_DISABLE="1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return [Figure(*figure) for figure in pool.submit(measure, row, target).result()]


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--target", default="codegen", show_default=True)
@click.option("--json", "json_file", type=click.Path(path_type=Path), help="Write the figures here too.")
def main(rows: tuple[str, ...], target: str, json_file: Path | None) -> None:
    results: dict[str, list[Figure]] = {}
    for row in rows or ROWS:
        started = time.perf_counter()
        results[row] = _measure_apart(row, target)
        table = [
            (
                x.what,
                f"{x.value:.2f}" if type(x.value) is float else str(x.value),
                x.goal,
                "" if x.is_met else "MISSED",
            )
            for x in results[row]
        ]
        title = f"{row} ({time.perf_counter() - started:.0f} s)"
        click.echo(tabulate(table, (title, "measured", "goal", ""), disable_numparse=True) + "\n")
    if json_file:
        json_file.write_text(
            json.dumps({row: {x.what: x.value for x in found} for row, found in results.items()})
        )
    missed = [f"{row}: {x.what}" for row, found in results.items() for x in found if not x.is_met]
    click.echo("\n".join([f"Goals missed: {len(missed)}", *missed]))


if __name__ == "__main__":
    main()
