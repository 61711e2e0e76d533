"""Says why torch.export failed on a model, and what to do."""

from __future__ import annotations

import traceback
from typing import Any

import torch
from torch import nn

from fxfusion.capturing import trials
from fxfusion.errors import CaptureError, FxFusionError, InputError, first_line

USE_THE_BACKEND = "torch.compile(model, backend='fxfusion')"


def explain(model: nn.Module, args: Any, kwargs: Any, error: Exception) -> FxFusionError:
    name = type(model).__name__
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.name == "forward" and "/torch/" not in f.filename]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    try:
        trials.answers(model, [(args, kwargs)])
    except CaptureError as refusal:
        return refusal
    except Exception as eager_error:
        if not any(tensor.is_meta for tensor in model.parameters()):
            return InputError(f"{name} itself fails on the example inputs{where}: {first_line(eager_error)}")
    advice = _advice(model, error, {frame.name for frame in frames})
    return CaptureError(f"torch.export cannot capture {name}{where}: {first_line(error)} {advice}")


def _advice(model: nn.Module, error: Exception, functions: set[str]) -> str:
    text = str(error)
    if "Constraints violated" in text or "conflicts between user-specified" in text:
        return "".join(line.strip(" -") for line in text.splitlines()[1:2])
    if "dynamic_shapes" in first_line(error):
        return ""
    if "Must provide a tree_name" in text:
        return (
            "This torch cannot give dynamic shapes to the items of **kwargs. Name them in forward's signature, "
            f"upgrade to torch 2.14, or use {USE_THE_BACKEND}."
        )
    if "is a view and is being modified inplace" in text:
        return "It runs only without gradients: pass freeze=True."
    if "Cache" in text:
        return "Hugging Face decoders can be captured only with use_cache=False. With a cache, use fxfusion.accelerate."
    if "not a known type" in text or "register_dataclass" in text or "pytree" in text:
        return (
            "Register a dataclass among its inputs or outputs with torch.export.register_dataclass, or use "
            f"{USE_THE_BACKEND}."
        )
    if functions & {"pack_padded_sequence", "pad_packed_sequence"}:
        return f"It packs sequences, whose shapes depend on data. Use {USE_THE_BACKEND}."
    if "data-dependent" in text:
        return (
            f"It branches on a tensor's contents: use torch.cond, fxfusion.accelerate, or {USE_THE_BACKEND}."
        )
    for path, part in model.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            return f"Its part {path} is TorchScript. Use {USE_THE_BACKEND}."
        if type(part).__module__.startswith("torch.ao.nn.quantized"):
            return f"Its part {path} holds packed quantised weights. Use {USE_THE_BACKEND}."
    return f"Use {USE_THE_BACKEND}, which leaves what it cannot trace to Python."
