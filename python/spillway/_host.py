"""Finds the stages and policies that a pipeline names. Importing it offers them to the runtime."""

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from spillway import _instance, _native, _worker, policies  # noqa: F401  (so that forks have them)
from spillway._failures import PipelineError
from spillway._recipe import Recipe
from spillway._signatures import Signature

# What a program has given as objects: its stages by name, and its policy under None.
program_code: dict[str | None, object] = {}


class PolicyRecipe:
    def __init__(self, code: Any) -> None:
        kinds = {
            policies.Policy: "devices",
            policies.JobPolicy: "jobs",
            policies.Placement: "placement",
        }
        bases = code.__mro__ if isinstance(code, type) else ()
        self.kind = next((kind for base, kind in kinds.items() if base in bases), None)
        if self.kind is None:
            raise PipelineError("derive it from spillway.policies.Policy, JobPolicy or Placement")
        self.ranks_tasks = self.kind == "devices" and code.rank is not policies.Policy.rank
        self._code = code

    def make(self, options: _native.Options, *device: policies.Device) -> object:
        values = Signature(self._code).read_options(options, after_input=bool(device))
        return self._code(*device, **values)


def add_module(path: Path) -> None:
    if not path.exists():
        raise PipelineError(f"there is no {path}")
    _search_in(path.parent)


def find_stage(
    uses: str, stage: str, folder: Path, keys: dict[str, Any]
) -> tuple[Recipe, list[Path]]:
    if stage in program_code:
        return Recipe(program_code[stage], keys), []
    return Recipe(_import(uses, folder), keys), _modules_in(folder)


def find_policy(name: str, folder: Path) -> tuple[PolicyRecipe, list[Path]]:
    if None in program_code and name == spelling_of(program_code[None]):
        return PolicyRecipe(program_code[None]), []
    return PolicyRecipe(_import(name, folder)), _modules_in(folder)


def spelling_of(code: Any) -> str:
    """A journal keeps it, so it says nothing that changes from one run to the next."""
    named = code if hasattr(code, "__qualname__") and hasattr(code, "__module__") else type(code)
    return f"python:{named.__module__}:{named.__qualname__}"


def describe_pipeline(
    name: str, header: dict[str, Any], stages: Sequence[tuple[str, dict[str, Any], str, int]]
) -> _native.Pipeline:
    """Takes the objects out of a program's pipeline, and leaves their names."""

    def named(table: dict[str, Any], key: str, owner: str | None) -> dict[str, Any]:
        if isinstance(table.get(key, ""), str):
            return table
        program_code[owner] = table[key]
        return {**table, key: spelling_of(table[key])}

    program_code.clear()
    tables = [(stage, named(keys, "uses", stage), *place) for stage, keys, *place in stages]
    return _native.Pipeline(name, named(header, "policy", None), tables)


def run_command(
    pipeline: _native.Pipeline | None, own_command: list[str], arguments: Sequence[str]
) -> int:
    # Python would not look at its own handler until the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    words = [[os.fsencode(word) for word in each] for each in (own_command, arguments)]
    return _native.run_command(pipeline, *words)


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import(spelling: str, folder: Path) -> Any:
    _, module_name, name = (spelling.split(":", 2) + [""])[:3]
    if not module_name or not name or module_name.endswith(".py") or "/" in module_name:
        raise PipelineError('write it like "python:module:Name", for a module.py beside the file')
    _search_in(folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name != module_name.split(".")[0]:
            raise
        raise PipelineError(
            f"there is no module {error.name} in {folder}, and {sys.executable} has none installed"
        ) from None
    finally:
        _flush()
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, each in vars(module).items() if _is_defined_in(each, module_name)]
        raise PipelineError(f"{module.__file__} has no {name}, only {own}") from None


def _is_defined_in(value: object, module_name: str) -> bool:
    return callable(value) and getattr(value, "__module__", None) == module_name


def _modules_in(folder: Path) -> list[Path]:
    found = []
    for name, module in list(sys.modules.items()):
        file = None if "." in name else getattr(module, "__dict__", {}).get("__file__")
        if file == str(folder / f"{name}.py"):
            found.append(Path(file))
        elif file == str(folder / name / "__init__.py") and name != "spillway":
            found.append(folder / name)
    return found


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


# This process is to be forked, so it must not start CUDA, and has no use for threads.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
if not _worker.USER_CHOSE_BLAS_THREADS:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
with contextlib.suppress(ImportError):  # Once here is quicker than once in each worker.
    import numpy  # noqa: F401
    import threadpoolctl  # noqa: F401
os.register_at_fork(before=_flush)
_native.offer_host()
