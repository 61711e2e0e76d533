"""Builds the model that a MODEL argument names, with example inputs where the source knows some."""

from __future__ import annotations

import inspect
import logging
import stat
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fxfusion.benchmarking.models import EMBEDDED, randomize_norms
from fxfusion.capturing.inputs import as_arguments
from fxfusion.errors import ConfigError, FxFusionError, brief, did_you_mean, first_line, shortened
from fxfusion.pipeline.loading import describe_failure, import_file
from fxfusion.support.paths import located, path_errors, shown
from fxfusion.support.signatures import signature_of

DEFAULT_TOKENS = 64
DEFAULT_IMAGE = (3, 224, 224)
_FORMS = f"a .pt2 file, file.py, file.py:factory, hf:NAME, timm:NAME, torchvision:NAME or one of {', '.join(EMBEDDED)}"


@dataclass
class Workload:
    model: nn.Module | ExportedProgram
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    note: str | None = None  # what the user should know about it
    dynamic_shapes: Any = None
    # For a forward whose parameters are all optional: those that it needs, each with its form for --input.
    usual_inputs: dict[str, str] = field(default_factory=dict)


def load_model(source: str, random_weights: bool = False, generates: bool = False) -> Workload:
    """The model is in eval mode. With ``generates``, the examples are those for ``generate()``."""
    library, _, name = source.partition(":")
    file, _, factory = source.rpartition(":")
    if library in _LIBRARIES and name:
        with _blamed_on(source):
            load = _for_generation if generates and library == "hf" else _LIBRARIES[library]
            workload = load(name, random_weights)
    elif source in EMBEDDED:
        workload = Workload(*EMBEDDED[source]())
    elif source.lower().endswith(".pt2"):
        workload = _from_program(_existing(source))
    elif file.lower().endswith(".py"):
        workload = _from_factory(_existing(file), factory)
    elif source.lower().endswith(".py"):
        workload = problem_in(defined_in(problem := _existing(source)), problem)
    else:
        raise ConfigError(f"{brief(source)} is not a model. Give {_FORMS}.")
    if isinstance(workload.model, nn.Module):
        workload.model.eval()
    return workload


def _existing(path: str) -> Path:
    with path_errors(f"{shown(path)} cannot be read"):
        file = located(path)
        with suppress(FileNotFoundError):
            if stat.S_ISREG(file.stat().st_mode):
                file.open("rb").close()
                return file
    raise ConfigError(f"There is no file {shown(path)}")


@contextmanager
def _blamed_on(source: str) -> Iterator[None]:
    """Each library has errors of its own for a wrong name, a failed download and a damaged file."""
    try:
        yield
    except FxFusionError:
        raise
    except Exception as error:
        failed_download = isinstance(error, OSError) and not source.startswith("hf:")
        hint = ". --random-weights needs no download." if failed_download else ""
        raise ConfigError(f"{source} cannot be loaded: {first_line(error).rstrip('.')}{hint}") from error


def _from_program(file: Path) -> Workload:
    if not zipfile.is_zipfile(file):
        raise ConfigError(
            f"{file} is not an exported program, or is cut short. Write it with torch.export.save."
        )
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        """torch logs the real error with its traceback, and then raises one that says nothing."""
        causes.extend([record.exc_info[1]] if record.exc_info and record.exc_info[1] else [])
        return False

    logger = logging.getLogger("torch.export")
    logger.addFilter(keep_cause)
    try:
        program = torch.export.load(file)
    except Exception as error:
        raise ConfigError(f"{file} cannot be loaded: {first_line([*causes, error][0])}") from error
    finally:
        logger.removeFilter(keep_cause)
    args, kwargs = program.example_inputs or ((), {})
    return Workload(program, tuple(args), dict(kwargs))


def defined_in(file: Path) -> dict[str, Any]:
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))  # as for a script, so that it can import its neighbours
    return vars(import_file(file, "model file"))


@contextmanager
def _calling(name: str, file: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        where, problem = describe_failure(error, file)
        raise ConfigError(f"{name}() failed at {where}: {problem}") from error


def problem_in(defined: Mapping[str, Any], file: Path) -> Workload:
    """Of a file in KernelBench's form."""
    if missing := [name for name in ("Model", "get_inputs", "get_init_inputs") if name not in defined]:
        raise ConfigError(
            f"Name the function that builds the model, as in {shown(str(file))}:build, or define "
            f"{' and '.join(missing)} in the file."
        )
    with _calling("get_init_inputs", file):
        arguments = [*defined["get_init_inputs"]()]
    with _calling("Model", file):
        model = defined["Model"](*arguments)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"Model() must give an nn.Module, not {_outline(model)}")
    with _calling("get_inputs", file):
        return Workload(model, as_arguments(defined["get_inputs"]()))


def _from_factory(file: Path, name: str) -> Workload:
    defined = defined_in(file)
    if name not in defined:
        raise ConfigError(f"{file} defines no {brief(name)}.{did_you_mean(name, defined)}")
    with _calling(name, file):
        made = defined[name] if isinstance(defined[name], (nn.Module, ExportedProgram)) else defined[name]()
    model, *examples = made if isinstance(made, (tuple, list)) and made else [made]
    kwargs = dict(examples.pop()) if examples and isinstance(examples[-1], Mapping) else {}
    if not isinstance(model, (nn.Module, ExportedProgram)) or len(examples) > 1:
        raise ConfigError(
            f"{name}() must return a model, (model, inputs) or (model, args, kwargs), not {_outline(made)}"
        )
    if isinstance(model, ExportedProgram) and not (examples or kwargs) and model.example_inputs:
        return Workload(model, *model.example_inputs)
    return Workload(model, as_arguments(examples[0] if examples else None), kwargs)


def _outline(made: Any) -> str:
    return f"({', '.join(map(_outline, made))})" if isinstance(made, tuple) else type(made).__name__


def _hugging_face_model(name: str, random_weights: bool, use_cache: bool) -> tuple[Any, str | None]:
    """The model, and what to say of its weights."""
    import transformers

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    for part in (config, config.get_text_config()):
        part.use_cache = use_cache
    # The class that the checkpoint was saved from has the head that its weights are for.
    saved_from = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    if random_weights:
        return (saved_from.from_config if saved_from is transformers.AutoModel else saved_from)(
            config
        ), _RANDOM
    model, loaded = saved_from.from_pretrained(name, config=config, dtype="auto", output_loading_info=True)
    if missing := sorted(loaded["missing_keys"]):  # transformers' own warning is switched off above
        return (
            model,
            f"The checkpoint lacks {shortened(', '.join(missing), 200)}, so those weights are random.",
        )
    return model, None


def _for_generation(name: str, random_weights: bool) -> Workload:
    model, note = _hugging_face_model(name, random_weights, use_cache=True)
    inputs = _hugging_face_inputs(model, name)
    prompt = {key: item for key, item in inputs.items() if key not in ("decoder_input_ids", "token_type_ids")}
    return Workload(model, (), prompt, note, usual_inputs={model.main_input_name: "SHAPE"})


def _from_hugging_face(name: str, random_weights: bool) -> Workload:
    # A cache is not a tensor, so it cannot be an output of a graph.
    model, note = _hugging_face_model(name, random_weights, use_cache=False)
    # A saved result that gives a plain dict can be loaded without transformers.
    model.register_forward_hook(lambda _, __, output: dict(output) if isinstance(output, Mapping) else output)
    usual = {model.main_input_name: "SHAPE"}
    if getattr(model.config, "is_encoder_decoder", False) and _takes(model, "decoder_input_ids"):
        usual["decoder_input_ids"] = "1x8:int64"
    return Workload(model, (), _hugging_face_inputs(model, name), note, usual_inputs=usual)


def _takes(model: nn.Module, name: str) -> bool:
    return name in signature_of(model.forward).parameters


def _hugging_face_inputs(model: Any, name: str) -> dict[str, torch.Tensor]:
    config = model.config
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", DEFAULT_IMAGE[1:])
        sides = (size, size) if isinstance(size, int) else size
        return {"pixel_values": torch.randn(1, getattr(config, "num_channels", 3), *sides, dtype=model.dtype)}
    if model.main_input_name != "input_ids":
        return {}
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or 0
    shape = 1, positions if 0 < positions < DEFAULT_TOKENS else DEFAULT_TOKENS
    inputs = {"input_ids": torch.randint(text.vocab_size, shape), "attention_mask": torch.ones(shape).long()}
    segments = getattr(text, "type_vocab_size", 0)
    # A saved program takes exactly the examples' keywords, so they must be those that the tokenizer gives.
    given = _tokenizer_keys(name)
    if given is None and segments > 1 and _takes(model, "token_type_ids"):
        given = [*inputs, "token_type_ids"]
    if given and "token_type_ids" in given:
        inputs["token_type_ids"] = torch.randint(max(segments, 1), shape)
    if given and "attention_mask" not in given:
        del inputs["attention_mask"]
    if getattr(config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = torch.randint(text.vocab_size, shape)
    return inputs


def _tokenizer_keys(name: str) -> list[str] | None:
    import transformers

    try:
        return list(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)("a"))
    except Exception:  # a checkpoint need not come with one, and each kind has its own way to be absent
        return None


def _from_timm(name: str, random_weights: bool) -> Workload:
    import timm

    if ":" not in name and not timm.is_model(name):
        raise ConfigError(f"timm has no model {name!r}.{did_you_mean(name, timm.list_models())}")
    model = timm.create_model(name, pretrained=not random_weights)
    image = torch.randn(1, *timm.data.resolve_model_data_config(model)["input_size"])
    if random_weights:
        return Workload(randomize_norms(model), (image,), note=_RANDOM)
    return Workload(model, (image,))


def _from_torchvision(name: str, random_weights: bool) -> Workload:
    from torchvision import models

    architecture, _, tag = name.partition(".")
    if architecture.lower() not in models.list_models():
        raise ConfigError(
            f"torchvision has no model {architecture!r}.{did_you_mean(name, models.list_models())}"
        )
    published = models.get_model_weights(architecture).__members__
    if tag and tag.upper() not in published:
        raise ConfigError(f"The weights of {architecture} are {', '.join(published)}, not {tag!r}")
    weights = published.get(tag.upper() or "DEFAULT")
    crop = list(getattr(weights and weights.transforms(), "crop_size", DEFAULT_IMAGE[1:]))
    image = torch.randn(1, 3, crop[0], crop[-1])
    if tag and not random_weights:
        return Workload(
            models.get_model(architecture, weights=weights, progress=sys.stderr.isatty()), (image,)
        )
    # Detection and segmentation models would otherwise download their backbone.
    builder = models.get_model_builder(architecture)
    no_backbone = (
        {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    )
    note = f"{_RANDOM} torchvision:{architecture}.DEFAULT has the pretrained ones."
    return Workload(randomize_norms(builder(weights=None, **no_backbone)), (image,), note=note)


_RANDOM = "The weights are random."
_LIBRARIES = {"hf": _from_hugging_face, "timm": _from_timm, "torchvision": _from_torchvision}
