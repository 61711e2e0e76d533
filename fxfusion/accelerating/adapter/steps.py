"""The model's part in the generation loop: from the tokens so far to the logits for the next.

After one call has been found to fit a graph, the following ones differ from it only in a few numbers. Those are written
into the graph's inputs, and the cache gets its views when someone could look.
"""

from __future__ import annotations

from typing import Any

import torch

from fxfusion.accelerating.adapter.decoders import CACHE, IDS, MASK, POSITIONS, SPARE, mask_of
from fxfusion.accelerating.adapter.stock import has_own_hooks
from fxfusion.accelerating.wrapping import part_of

_STEPS_AHEAD = 512  # that a mask has room for


class Steps:
    """With ``is_watched``, code of the caller's runs between the steps and may change the model or its own cache."""

    def __init__(self, model: Any, model_kwargs: dict[str, Any], is_watched: bool) -> None:
        self._model, self._kwargs, self._is_watched = model, model_kwargs, is_watched
        self._run: _Run | None = None

    @property
    def cache(self) -> Any:
        return self._kwargs[CACHE]

    def __enter__(self) -> Steps:
        return self

    def __exit__(self, *error: object) -> None:
        self._end_run()

    def first(self, input_ids: torch.Tensor, config: Any) -> torch.Tensor:
        is_first = not config.is_assistant
        return self._taken(self._model._prefill(input_ids, config, self._kwargs, is_first_iteration=is_first))

    def next(self, input_ids: torch.Tensor) -> torch.Tensor:
        if self._run and (logits := self._run.step(input_ids)) is not None:
            return logits
        self._end_run()
        inputs = self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **self._kwargs)
        self._run = _Run.of(self._model, inputs | {"return_dict": True}, self._is_watched)
        if self._run and (logits := self._run.step(input_ids)) is not None:
            return logits
        self._run = None
        return self._taken(self._model(**inputs, return_dict=True))

    def _taken(self, outputs: Any) -> torch.Tensor:
        self._kwargs = self._model._update_model_kwargs_for_generation(outputs, self._kwargs)
        return outputs.logits[:, -1].to("cpu", torch.float32, copy=True)  # type: ignore[no-any-return]

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run:
            run.show_cache()
            self._kwargs = self._model._update_model_kwargs_for_generation(
                {}, self._kwargs, num_new_tokens=run.count
            )


class _Run:
    """Steps in a row on one graph."""

    def __init__(self, model: Any, ready: Any, is_watched: bool) -> None:
        self.count = 0
        self._model, self._ready, self._is_watched = model, ready, is_watched
        ((self._cache, self._store),) = ready.call.caches
        self._is_callers = is_watched and getattr(self._cache, "_is_user_defined", False)
        self._shelves = ready.graph.outputs.updates[0].shelves
        tensors = {name: x.clone() for name, x in zip(ready.call.tensor_names, ready.call.tensors)}
        tensors[MASK] = mask_of(tensors[MASK], tensors[IDS], tensors[MASK].shape[1] + _STEPS_AHEAD)
        self._tensors, self._most = (
            [*tensors.values()],
            min(_STEPS_AHEAD - SPARE, self._store.steps_in_form()),
        )
        self._ids = tensors[IDS].numpy()
        self._positions = tensors[POSITIONS].numpy() if POSITIONS in tensors else None
        self._is_shown = True

    @staticmethod
    def of(model: Any, inputs: dict[str, Any], is_watched: bool) -> _Run | None:
        part = None if has_own_hooks(model) else part_of(model)
        if part is None or (ready := part.ready(inputs)) is None:
            return None
        outputs, call = ready.graph.outputs, ready.call
        if (outputs.tensors, outputs.numbers) != (1, 0) or not all(x.is_cpu for x in call.tensors):
            return None
        result, changes = outputs.assembled(call, [logits := torch.empty(0)])
        is_usual = (
            isinstance(result, dict)
            and result.get("logits") is logits
            and result.get(CACHE) is inputs[CACHE]
            and len(outputs.updates[0].groups) == len(outputs.updates[0].shelves) == len(call.past_lengths)
            and all(x.dtype is torch.long for name, x in call.kwargs.items() if name in (IDS, POSITIONS))
        )
        return _Run(model, ready, is_watched) if is_usual and not changes else None

    def step(self, input_ids: torch.Tensor) -> torch.Tensor | None:
        """None if this step is for the model's own call, and then nothing has been done."""
        if self.count >= self._most or (self._is_watched and self.count and not self._holds()):
            return None
        graph, store = self._ready.graph, self._store
        self._ids[:] = input_ids.numpy()[:, -1:]
        if (inputs := graph.checked([*self._tensors, *store.tensors(lead=1)])) is None:
            return None
        try:
            logits, *stacks = graph.run(*inputs)
        except Exception:  # the model's own call will say why
            return None
        store.write(self._shelves, stacks)
        self.count, self._is_shown = self.count + 1, False
        graph.report.calls += 1
        if self._positions is not None:
            self._positions += 1
        if self._is_callers:
            self.show_cache()
        return logits.select(1, -1).float().contiguous()  # type: ignore[no-any-return]

    def _holds(self) -> bool:
        if self._is_callers and not self._store.holds(self._cache):
            return False
        return not has_own_hooks(self._model) and part_of(self._model) is not None and self._ready.holds()

    def show_cache(self) -> None:
        if not self._is_shown:
            self._is_shown = True
            self._store.show(self._shelves)
