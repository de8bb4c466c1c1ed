"""How a stage's code gets into a process that is no fork of one that has it."""

import contextlib
import functools
import importlib
import io
import marshal
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from spillway import _packaged, _randomness, _settings
from spillway._exchange_stages import Connected
from spillway._failures import PipelineError
from spillway._fingerprints import Fingerprint, Fingerprinter, fingerprints_of
from spillway._inheritance import Inheritance
from spillway._reach import Reach
from spillway._recipe import Outline


@dataclass(frozen=True)
class Named:
    """As a pipeline file names it: "python:module:Name", or a built-in stage."""

    spelling: str
    folder: Path

    def load(self) -> Any:
        if not self.spelling.startswith("python:"):
            return _packaged.load(self.spelling, self.folder)
        _, module_name, name = (self.spelling.split(":", 2) + [""])[:3]
        if not module_name or not name or module_name.endswith(".py") or "/" in module_name:
            raise PipelineError(
                'write it like "python:module:Name", for a module.py beside the file'
            )
        search_in(self.folder)
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if error.name != module_name.split(".")[0]:
                raise
            raise PipelineError(
                f"there is no module {error.name} in {self.folder}, and {sys.executable} has none "
                "installed"
            ) from None
        try:
            return functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            own = [key for key, each in vars(module).items() if _is_defined_in(each, module_name)]
            raise PipelineError(f"{module.__file__} has no {name}, only {own}") from None

    def modules(self) -> list[Path]:
        """Those beside the file that have been imported, for hosts that lack them."""
        found = []
        for name, module in list(sys.modules.items()):
            file = None if "." in name else getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(file, str) or not file.startswith(str(self.folder)):
                continue
            if file == str(self.folder / f"{name}.py"):
                found.append(Path(file))
            elif file == str(self.folder / name / "__init__.py") and name != "spillway":
                found.append(self.folder / name)
        return found


class Pickled:
    """An object of a program's, with the program's settings. `outline` is None if it is no stage."""

    def __init__(self, code: Any, outline: Outline | None, settings: list[bytes]) -> None:
        self.spelling = spelling_of(code)
        self.outline = outline
        self._settings = settings
        self._seeds = pickle.dumps(_randomness.program_seeds())
        self.fingerprints = fingerprinter_of(code, at_once=True)
        reach = Reach(code)
        in_script = {
            each.name: each.value
            for each in reach.bindings.values()
            if isinstance(each.value, FunctionType | type) and each.value.__module__ == "__main__"
        }
        main = {key: vars(sys.modules["__main__"]).get(key) for key in ("__file__", "__spec__")}
        self._pickle = dumps((code, _settings.module_values(reach), main | in_script))

    def load(self) -> Any:
        _settings.apply(self._settings)  # For what the imports do, and then over what they did.
        code, module_values, in_script = pickle.loads(self._pickle)
        _settings.set_module_values(module_values)
        _settings.apply(self._settings)
        # `multiprocessing` sends a function by its name.
        vars(sys.modules["__main__"]).update({k: v for k, v in in_script.items() if v is not None})
        with contextlib.suppress(ImportError):  # Another environment may lack a seeded library.
            _randomness.seed_as(pickle.loads(self._seeds))
        return code

    def modules(self) -> list[Path]:
        return []


def fingerprinter_of(code: Any, *, at_once: bool = False) -> Fingerprinter:
    """If `at_once`, it looks at the code now, and can be pickled without it."""
    if isinstance(code, Connected):
        return code.fingerprints
    if isinstance(code, type) and code.__module__.startswith("spillway."):
        return functools.partial(_as_taken, [])
    if at_once:
        return functools.partial(_as_taken, fingerprints_of(code))
    return lambda _: fingerprints_of(code)


def _as_taken(found: list[Fingerprint], run_folder: Path) -> list[Fingerprint]:
    return found


def spelling_of(code: Any) -> str:
    """A journal keeps it, so it says nothing that changes from one run to the next."""
    if isinstance(code, Pickled):
        return code.spelling
    code = code.code if isinstance(code, Inheritance) else code
    named = code if hasattr(code, "__qualname__") and hasattr(code, "__module__") else type(code)
    return f"python:{named.__module__}:{named.__qualname__}"


def search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def dumps(value: object) -> bytes:
    _Pickler(pickled := io.BytesIO()).dump(value)
    return pickled.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """cloudpickle would leave out the name of the code's file, which tracebacks need."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _is_defined_in(value: object, module_name: str) -> bool:
    return callable(value) and getattr(value, "__module__", None) == module_name
