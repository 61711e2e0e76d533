"""Measures ``generate()`` of a transformers model against that of its accelerated form."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from tabulate import tabulate

from fxfusion.accelerating.accelerating import accelerate, acceleration_report, parts_in
from fxfusion.accelerating.report import AccelerationReport
from fxfusion.budget.error import over_budget
from fxfusion.errors import ConfigError, FxFusionError, InputError, first_line
from fxfusion.support.comparison import difference
from fxfusion.support.timing import MIN_ROUNDS, Timing, speed_up, summarise


@dataclass(frozen=True)
class GenerationTiming:
    first_token: Timing  # from the call of generate() on
    step: Timing  # for each later token of every row

    @property
    def tokens_per_second(self) -> float:
        return 1 / self.step.median


@dataclass(frozen=True, repr=False)
class GenerationBenchmark:
    original: GenerationTiming
    optimized: GenerationTiming
    same_tokens: bool
    mismatch: str | None  # how the scores differ where the tokens first do, unless that is a near tie
    first_answer_seconds: float  # from accelerate() to the end of the first answer
    threads: int
    model: Any  # the accelerated one

    @property
    def report(self) -> AccelerationReport:
        return acceleration_report(self.model)

    @property
    def speedup(self) -> float:
        return speed_up(self.optimized.step, self.original.step)

    def __str__(self) -> str:
        rows = [
            (name, timing.tokens_per_second, timing.first_token.median * 1e3, len(timing.step.turns))
            for name, timing in (("original", self.original), ("optimized", self.optimized))
        ]
        tokens = "the same" if self.same_tokens else "the same up to a near tie"
        lines = [
            tabulate(rows, ("", "tokens/s", "first token ms", "runs"), floatfmt=".1f"),
            f"Speed-up: {self.speedup:.2f}x (threads: {self.threads}; "
            f"first answer in {self.first_answer_seconds:.1f} s)",
            f"THE TOKENS DISAGREE: {self.mismatch}" if self.mismatch else f"The greedy tokens are {tokens}.",
        ]
        return "\n".join([*lines, "", str(self.report)])

    __repr__ = __str__


class _Answer:
    """One greedy answer. It is the logits processor too, which generate() calls once for each token."""

    def __init__(
        self, model: Any, inputs: Mapping[str, Any], tokens: int, keeps_scores: bool = False
    ) -> None:
        from transformers import LogitsProcessorList

        self.scores: list[torch.Tensor] = []
        self._keeps_scores, self._times = keeps_scores, [perf_counter()]
        self.ids = model.generate(
            **inputs,
            do_sample=False,
            num_beams=1,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            logits_processor=LogitsProcessorList([self]),
        )
        started, first, *later = self._times
        self.first_token, self.step = first - started, (later[-1] - first) / len(later) / len(self.ids)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._times.append(perf_counter())
        self.scores += [scores.clone()] if self._keeps_scores else []
        return scores

    def mismatch(self, other: _Answer, max_error: float | None, dtype: torch.dtype) -> str | None:
        """generate() widens the logits, which are only as exact as the model's ``dtype``."""
        pairs = zip(self.scores, other.scores)
        parting = next((pair for pair in pairs if not torch.equal(*(x.argmax(-1) for x in pair))), None)
        if parting is None:
            return None
        if max_error is None:
            return difference(parting[0].to(dtype), parting[1].to(dtype))
        return over_budget(parting[0], parting[1], max_error, of_scores=True)


def benchmark_generation(
    model: Any, inputs: Mapping[str, Any], tokens: int, seconds: float = 2.0, **settings: Any
) -> GenerationBenchmark:
    """Both models give ``tokens`` greedy tokens for the prompt, in turns, for about ``seconds``."""
    if not 0 <= seconds < math.inf:
        raise ConfigError(f"seconds must be a number from 0 up, not {seconds!r}")
    if not (hasattr(model, "generate") and getattr(model, "can_generate", bool)()):
        raise InputError(
            f"{type(model).__name__} has no generate(). That needs a language model with its head."
        )
    try:
        expected = _Answer(model, inputs, tokens, keeps_scores=True)
    except FxFusionError:
        raise
    except Exception as error:
        raise InputError(
            f"{type(model).__name__} itself fails to generate {tokens} tokens: {first_line(error)}"
        ) from error
    started = perf_counter()
    fast = accelerate(model, **settings)
    actual = _Answer(fast, inputs, tokens, keeps_scores=True)
    first_answer = perf_counter() - started
    answers: dict[Any, list[_Answer]] = {model: [], fast: []}
    deadline = perf_counter() + seconds
    while len(answers[fast]) < MIN_ROUNDS or perf_counter() < deadline:
        for each, runs in answers.items():
            runs.append(_Answer(each, inputs, tokens))
    budget = parts_in(fast)[""].budget
    original, optimized = (
        GenerationTiming(
            summarise([[run.first_token] for run in runs]), summarise([[run.step] for run in runs])
        )
        for runs in answers.values()
    )
    return GenerationBenchmark(
        original,
        optimized,
        torch.equal(expected.ids, actual.ids),
        expected.mismatch(actual, budget.max_error if budget else None, next(model.parameters()).dtype),
        first_answer,
        torch.get_num_threads(),
        fast,
    )
