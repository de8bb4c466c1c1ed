"""What kind of stage a function, class, object or iterable is, found without running it."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from spillway import _native
from spillway._failures import PipelineError
from spillway._signatures import Signature
from spillway._traits import has_stage_methods, is_code, traits_of

_CALLS = ("start", "produce", "step", "on_timer", "finish", "save", "restore")
Calls = dict[str, Callable[..., Any]]


class Recipe:
    """`keys` are the stage's in the pipeline. The runtime reads the other attributes by name."""

    def __init__(self, code: Any, keys: Mapping[str, Any]) -> None:
        if not is_code(code):
            code = _source_of(code)
        self._code = code
        self._is_class = inspect.isclass(code)
        self._has_methods = self._is_class or has_stage_methods(code)
        self.keys = keys
        self.traits = traits_of(code)
        self._names = self._method_names() if self._has_methods else {self._role(): "__call__"}
        self._signatures = {call: self._signature_of(name) for call, name in self._names.items()}
        self._check()

        self.is_source = "produce" in self._names
        self.takes_input = "step" in self._names
        self.takes_batches = self.takes_input and self._signatures["step"].takes_list
        self.is_stateful = "save" in self._names or bool(self.traits.saves)
        self.has_timers = "on_timer" in self._names
        self.may_emit_at_finish = "finish" in self._names
        self.may_remember = self._has_methods and self.takes_input
        self.steps_in_runs = (
            self.takes_input
            and not (self.takes_batches or self.is_stateful or self.has_timers)
            and not (self.may_emit_at_finish or self.traits.writes_files)
            and not _pauses(self._member(self._names["step"]))
        )

    def takes_argument(self, call: str) -> bool:
        return self._signatures[call].first is not None

    def read_options(self, options: _native.Options) -> dict[str, Any]:
        if self._is_class:
            return Signature(self._code).read_options(options, after_input=False)
        if self._has_methods:
            return {}
        [signature] = self._signatures.values()
        return signature.read_options(options, after_input=self.takes_input)

    def make(self, options: dict[str, Any], ctx: object) -> tuple[object, Calls]:
        """The user's object, and its calls, which take only their inputs."""
        if not self._has_methods:
            [(call, signature)] = self._signatures.items()
            return self._code, {call: signature.bind(self._code, ctx, options)}
        if self._is_class:
            made = Signature(self._code).bind(self._code, ctx, options)()
        else:  # Only keys share a worker.
            made = copy.deepcopy(self._code) if "key" in self.keys else self._code
        return made, {
            call: self._signatures[call].bind(getattr(made, name), ctx)
            for call, name in self._names.items()
        }

    def _member(self, name: str) -> Any:
        return getattr(self._code, name) if self._has_methods else self._code

    def _method_names(self) -> dict[str, str]:
        names = {call: call for call in _CALLS if callable(getattr(self._code, call, None))}
        if names.keys().isdisjoint({"step", "produce"}) and "__call__" in dir(self._code):
            names["step"] = "__call__"
        return names

    def _signature_of(self, name: str) -> Signature:
        is_unbound = self._is_class and inspect.isfunction(inspect.getattr_static(self._code, name))
        return Signature(self._member(name), int(is_unbound))

    def _role(self) -> str:
        first = Signature(self._code).first
        if first is None:
            return "produce"
        wants_task = first.name in ("task", "tasks") or (
            first.default is first.empty and first.name not in self.keys.get("with", ())
        )
        return "step" if wants_task or "from" in self.keys else "produce"

    def _check(self) -> None:
        calls = self._names.keys()
        if calls.isdisjoint({"step", "produce"}):
            raise PipelineError("it needs a method `step(task)`, or as a source `produce()`")
        if "step" in calls and not self.takes_argument("step"):
            raise PipelineError("its `step` needs a parameter for the task")
        if ("save" in calls) != ("restore" in calls):
            raise PipelineError("a stateful stage needs both `save()` and `restore(state)`")
        if self.traits.saves and ("save" in calls or not self._has_methods):
            raise PipelineError("`saves` is for a class that has no `save()`")


def _source_of(items: object) -> Callable[[], Iterable[object]]:
    if not isinstance(items, Iterable):
        raise PipelineError(
            f"it is of type {type(items).__name__}, and a stage is a function, a class or an iterable"
        )
    return lambda: ({"value": None} if item is None else item for item in items)


def _pauses(function: Any) -> bool:
    kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    layers = (function, inspect.unwrap(function), type(function).__call__)
    return any(is_kind(layer) for is_kind in kinds for layer in layers)
