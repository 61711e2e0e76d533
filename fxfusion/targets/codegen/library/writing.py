"""``write_library``: builds the folder beside its place, and then moves it there."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch import nn

from fxfusion.errors import ConfigError, Refused, brief
from fxfusion.support.paths import located, path_errors, shown
from fxfusion.support.temporary import temporary_folder
from fxfusion.support.torch_internals import without_autocast
from fxfusion.targets.codegen.library.careful_way import without_shortcuts
from fxfusion.targets.codegen.library.instruction_sets import (
    check_cpu,
    compiler_for,
    flags_for_any_cpu,
    used_by,
)
from fxfusion.targets.codegen.library.weights_file import write_weights
from fxfusion.targets.codegen.library.whole_model import WholeModel
from fxfusion.targets.codegen.render.description import WAYS, description, header_comment
from fxfusion.targets.codegen.render.plan import Formulas
from fxfusion.targets.codegen.render.size_rules import broken_rule
from fxfusion.targets.codegen.render.source import source_of
from fxfusion.targets.codegen.runtime.compiler import KERNELS, LIBRARIES, Compiler, OneWarning
from fxfusion.targets.codegen.runtime.flags import FOR_KERNELS, FOR_LOOPS
from fxfusion.targets.codegen.schedule.program import Program

PARTS = Path(__file__).parent / "parts"
_PRIVATE = "-fvisibility=hidden", "-ffunction-sections"  # so the linker drops the kernels that nothing calls


def write_library(module: nn.Module, folder: str | os.PathLike[str], cpu: str = "native") -> None:
    """Writes a result of ``optimize`` that is one codegen region as libmodel.so, model.h, weights.bin and model.py.

    The folder must be new or empty. ``cpu`` is "native", or a level such as "x86-64-v3".
    """
    check_cpu(cpu)
    final = free_folder(folder)
    try:
        whole, compiler = WholeModel(module), compiler_for(cpu)
        with path_errors(f"{shown(folder)} cannot be written"), temporary_folder(final.parent) as work:
            (draft := work / "draft").mkdir()
            _write(whole, compiler, work, draft)
            (draft / "model.h").write_text(
                header_comment(whole.inputs, whole.outputs, cpu) + (PARTS / "model.h").read_text()
            )
            (draft / "model.py").write_bytes((PARTS / "model.py").read_bytes())
            for path in draft.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())  # some file systems tell only now that they are full
            draft.rename(final)  # which fails if another program has put a file there meanwhile
    except Refused as refusal:
        raise ConfigError(f"No library was written, because {refusal}") from None


def free_folder(folder: str | os.PathLike[str]) -> Path:
    """Where the library will be. Raises ConfigError if it cannot be there."""
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
        raise ConfigError(f"folder must be a path, not {brief(folder)}")
    problem = f"{shown(folder)} cannot be written"
    with path_errors(problem):
        final = located(folder)
        if not final.parent.is_dir():
            raise ConfigError(f"{problem}: there is no folder {shown(final.parent)}")
        if final.exists() and (not final.is_dir() or any(final.iterdir())):
            raise ConfigError(f"{problem}: it is there already. Remove it, or name a new or empty folder.")
        if final.exists() and (os.path.ismount(final) or final.samefile(os.curdir)):
            raise ConfigError(
                f"{problem}: it is in use, and cannot be replaced. Name a new folder inside it."
            )
        if not os.access(final.parent, os.W_OK):
            raise ConfigError(f"{problem}: the folder that holds it is read-only")
    return final


def _write(whole: WholeModel, compiler: Compiler, work: Path, draft: Path) -> None:
    """The two files that belong together: the weights and the code."""
    rules = broken_rule(whole.rules, whole.size_codes)
    blueprints = filter(None, [whole.blueprint, without_shortcuts(whole.blueprint)])
    with without_autocast():
        programs = [Program(compiler.cpu, each, whole.constants) for each in blueprints]
    formulas = [*map(Formulas, programs)]
    sources = [each.text for each in map(source_of, programs, formulas)]
    used = set().union(*(program.kernels for program in programs))
    with (draft / "weights.bin").open("x+b") as file:
        constants = [
            [x.data for x in program.buffers.constants if x.data is not None] for program in programs
        ]
        weights = write_weights(file, constants, "\n".join([*sources, *rules]))
    kernels = [name if name in used else None for name in LIBRARIES]
    (work / "description.c").write_text(
        description(whole.inputs, whole.outputs, rules, formulas[0], weights, kernels, used_by(compiler))
    )
    compiler.run(
        *flags_for_any_cpu(compiler), *_PRIVATE, "-iquote", PARTS, *sorted(PARTS.glob("*.c")), work / "description.c",
        *_objects(compiler, sources, sorted({each for name in used for each in LIBRARIES[name]}), work),
        "-shared", "-pthread", "-Wl,-soname,libmodel.so,--gc-sections", "-o", draft / "libmodel.so", "-lm",
    )  # fmt: skip


def _objects(compiler: Compiler, regions: Sequence[str], kernels: Sequence[str], work: Path) -> list[Path]:
    units = {name: (source, [*FOR_LOOPS, f"-DREGION_NAME={name}"]) for name, source in zip(WAYS, regions)}
    units |= {name: ((KERNELS / f"{name}.c").read_text(), [*FOR_KERNELS]) for name in kernels}
    warn = OneWarning()

    def compiled(name: str) -> Path:
        source, flags = units[name]
        (path := work / f"{name}.o").write_bytes(
            compiler.object_file(name, source, [*flags, *_PRIVATE], warn)
        )
        return path

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [*pool.map(compiled, units)]
