"""Measures ``accelerate(model).generate()`` beside llama.cpp: ``python -m benchmarks.generation [ROW]...``.

It needs the generation-benchmarks extra, compiled for this CPU. Each row runs in a new process.
"""

from __future__ import annotations

import copy
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
import torch.nn.functional as F
import transformers
from tabulate import tabulate

import fxfusion
from benchmarks.llama_peer import Llama, converted, write_gguf
from benchmarks.texts import paragraphs
from fxfusion.support.timing import IDLE_SECONDS, Timing, speed_up, summarise, time_interleaved

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = {None: ("F16", "BF16"), "int8": ("Q8_0",), "int4": ("Q4_0",)}  # of each precision
SHORT, PROMPT, LONG, STEPS, ROUNDS = 16, 512, 4096, 32, 5
PAGES, PAGE = 4, 256  # for the perplexity
Row = dict[str, Any]
Case = tuple[int, int]  # the length of its prompt, and a number of steps
USUAL = {"steps": (SHORT, STEPS), f"prompt of {PROMPT}": (PROMPT, 0)}


def smollm2() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2)


def qwen2() -> Any:
    """The sizes of Qwen2-0.5B, with random weights."""
    config = transformers.Qwen2Config(
        hidden_size=896, intermediate_size=4864, num_hidden_layers=24, num_attention_heads=14,
        num_key_value_heads=2, tie_word_embeddings=True,
    )  # fmt: skip
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _tokens() -> list[int]:
    tokens: list[int] = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(" ".join(paragraphs())).input_ids
    return tokens


class _Clock:
    """A streamer, which is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _greedy(model: Any, prompt: Sequence[int], count: int, **options: Any) -> torch.Tensor:
    ids = torch.tensor([prompt])
    options |= {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)  # type: ignore[no-any-return]


def _our_seconds(model: Any, prompt: Sequence[int], steps: int) -> float:
    """For each step, or without steps for each token of the prompt."""
    started = time.perf_counter()
    _greedy(model, prompt, 1 + steps, streamer=(clock := _Clock()))
    return (clock.times[-1] - clock.times[1]) / steps if steps else (clock.times[1] - started) / len(prompt)


def _llama_call(llama: Llama, prompt: Sequence[int], steps: int) -> Callable[[], float]:
    known = len(prompt) - 1 if steps else 0
    llama.keep(0)
    llama.logits_after(prompt[: known + 1])

    def seconds() -> float:
        llama.keep(known)
        started, tokens = time.perf_counter(), prompt[known:]
        for _ in range(steps or 1):
            tokens = [int(llama.logits_after(tokens).argmax())]
        return (time.perf_counter() - started) / (steps or len(prompt))

    return seconds


def _in_turns(calls: Mapping[str, Callable[[], float]]) -> dict[str, Timing]:
    """Each call gives its own time. The first round builds what it needs, and is left out."""
    turns: dict[str, list[list[float]]] = {name: [] for name in calls}
    for _ in range(1 + ROUNDS):
        for name, call in calls.items():
            time.sleep(IDLE_SECONDS)
            turns[name].append([call()])
    return {name: summarise(times[1:]) for name, times in turns.items()}


def against_llama(load: Callable[[], Any], precision: str | None, cases: Mapping[str, Case]) -> list[Row]:
    """Each case takes the peer's fastest format, with or without its flash attention."""
    model, tokens, rows = load(), _tokens(), []
    fast = fxfusion.accelerate(model, precision=precision, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, source := Path(folder, "model.gguf"))
        peers = {
            f"{path.stem}{', flash' * flash}": Llama(path, LONG + STEPS, model.config.vocab_size, flash)
            for path in [converted(source, each) for each in PEERS[precision]]
            for flash in (False, True)
        }
    exact = model(torch.tensor([tokens[:SHORT]])).logits[0, -1].float()
    for name, llama in peers.items():
        if F.cosine_similarity(torch.tensor(llama.logits_after(tokens[:SHORT])), exact, 0) < 0.8:
            raise RuntimeError(f"llama.cpp's {name} is not the same model")
    _greedy(fast, tokens[:SHORT], STEPS)  # it builds, and compares its first steps with eager
    for case, (length, steps) in cases.items():
        calls = {name: _llama_call(llama, tokens[:length], steps) for name, llama in peers.items()}
        trial = {name: min(call() for _ in range(3 if steps else 1)) for name, call in calls.items()}
        best = min(trial, key=trial.__getitem__)
        timings = _in_turns({best: calls[best], "ours": partial(_our_seconds, fast, tokens[:length], steps)})
        ours = timings["ours"]
        rates = {"tokens/s": 1 / ours.median, "llama.cpp": 1 / timings[best].median}
        rows.append({"case": case, **rates, "as": best, "ratio": speed_up(ours, timings[best])})
    return rows


def _perplexity(model: Any, pages: Sequence[Sequence[int]]) -> float:
    """A token at a time, through ``generate()``."""
    losses: list[float] = []

    def force(page: Sequence[int], ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        following = torch.tensor([page[ids.shape[1]]])
        losses.append(F.cross_entropy(scores, following).item())
        return F.one_hot(following, scores.shape[1]).float()

    for page in pages:
        _greedy(model, page[:SHORT], len(page) - SHORT, logits_processor=[partial(force, page)])
    return math.exp(statistics.mean(losses))


def _plainly_rounded(model: Any) -> Any:
    """Each matrix, to the nearest of 15 steps in groups of 32."""
    model = copy.deepcopy(model)
    for groups in (weight.view(-1, 32) for weight in model.parameters() if weight.ndim == 2):
        steps = groups.float().abs().amax(1, keepdim=True) / 7
        groups.copy_((groups / steps).nan_to_num().round() * steps)
    return model


def perplexities() -> list[Row]:
    model, tokens = smollm2(), _tokens()
    pages = [tokens[start : start + PAGE] for start in range(0, PAGES * PAGE, PAGE)]
    models = {"eager": model, "eager, plain rounding to 4 bits": _plainly_rounded(model)} | {
        each or "as it loads": fxfusion.accelerate(model, precision=each, progress=False) for each in PEERS
    }
    return [{"model": name, "perplexity": _perplexity(each, pages)} for name, each in models.items()]


def prompt_lookup() -> list[Row]:
    """The model is asked to repeat a paragraph."""
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(SMOLLM2), []
    request = {"role": "user", "content": f"Repeat this text word for word:\n\n{paragraphs()[0]}"}
    chat: Any = tokenizer.apply_chat_template([request], add_generation_prompt=True)
    for dtype in (torch.bfloat16, torch.float32):
        plain = partial(
            _greedy, fxfusion.accelerate(smollm2().to(dtype), progress=False), chat.input_ids, 2 * STEPS
        )
        calls = {"plain": plain, "lookup": partial(plain, prompt_lookup_num_tokens=8)}
        is_same = torch.equal(calls["plain"](), calls["lookup"]())
        timings = time_interleaved(calls, 5.0)
        rows.append(
            {"dtype": dtype, "same tokens": is_same, "ratio": speed_up(timings["lookup"], timings["plain"])}
        )
    return rows


ROWS: dict[str, Callable[[], list[Row]]] = {
    f"{load.__name__}{f'_{precision}' if precision else ''}": partial(against_llama, load, precision, USUAL)
    for load in (smollm2, qwen2)
    for precision in PEERS
}
ROWS["smollm2_long"] = partial(against_llama, smollm2, None, {f"steps after {LONG}": (LONG, STEPS)})
ROWS |= {"perplexity": perplexities, "lookup": prompt_lookup}


def measure(row: str) -> list[Row]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        return ROWS[row]()


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
def main(rows: tuple[str, ...]) -> None:
    for row in rows or ROWS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            table = pool.submit(measure, row).result()
        click.echo(f"{row}\n{tabulate(table, 'keys', 'github', floatfmt='.2f')}\n")


if __name__ == "__main__":
    main()
