"""The `Context` of an instance in a worker."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from spillway import _native
from spillway._event_loop import EventLoop
from spillway._packing import pack
from spillway._requests import note_set_anew
from spillway._task import ROW, Task, received
from spillway._tensors import as_array, as_torch, is_torch, to_native, type_number


@dataclass
class AsyncCall:
    """What a coroutine has of its step, since it goes on between the node's calls."""

    parent: Task | None
    leaders: dict[str, tuple[int, Task]]
    outputs: list[tuple[str, _native.Task]] = field(default_factory=list)
    # Only for a step that overlaps with others.
    rest: _native.Completion | None = None


async_call: ContextVar[AsyncCall | None] = ContextVar("async_call", default=None)


class WorkerContext:
    _run_folder: ClassVar[Path | None] = None

    def __init__(
        self,
        native: _native.Context,
        follows: Sequence[str],
        terms: Mapping[str, Any],
        loop: EventLoop,
    ) -> None:
        self.native = native
        self.terms = terms
        self.follows = follows
        self._loop = loop
        self._latest: dict[str, tuple[int, Task]] = {}
        self._versions_read: dict[str, int] = {}
        # The input of the step that is being taken, unless that takes a batch.
        self.parent: Task | None = None
        # Takes what is emitted, during a step on a block.
        self.divert: Callable[[Any, str], None] | None = None
        # Has an engine let go of its cache, when its GPU's memory is wanted.
        self.lend_memory: Callable[[], None] | None = None

    def emit(self, value: object, output: str = "") -> None:
        if not isinstance(output, str):
            raise TypeError("ctx.emit() takes the value first, and then the name of an output")
        if self.divert is not None:
            self.divert(value, output)
            return
        call = async_call.get()
        self.emit_from(call.parent if call else self.parent, value, output)

    def emit_from(self, parent: Task | None, value: object, output: str = "") -> None:
        if isinstance(value, Task) and value._came_as is not None:
            task = value._came_as if value._values is None else pack(value._values, value._came_as)
        else:
            values = value if isinstance(value, Mapping) else {"value": value}
            if isinstance(value, Task) and (types := value._column_types()):
                values = {**value, ROW: [value.index, types]}
            if parent is None:
                task = pack(values, None)
            else:
                kept = dict(parent._unpacked())
                note_set_anew(kept, values)
                task = pack(kept | dict(values), parent._came_as)
        self.send(task, output)

    def send(self, task: _native.Task, output: str = "") -> None:
        if (call := async_call.get()) is None:
            self.native.emit(output, task)
        else:
            call.outputs.append((output, task))

    async def ask(self, stage: str, value: object) -> Task | None:
        answers = await self.ask_all(stage, value)
        if len(answers) > 1:
            raise RuntimeError(
                f'stage "{stage}" answered with {len(answers)} tasks. Use ctx.ask_all().'
            )
        return answers[0] if answers else None

    async def ask_all(self, stage: str, value: object) -> list[Task]:
        if (call := async_call.get()) is None or call.rest is None:
            raise RuntimeError("ctx.ask() is for an `async def` step of a stage that has `asks`")
        asked = pack(value if isinstance(value, Mapping) else {"value": value}, None)
        return list(map(received, await self._loop.ask(call.rest, stage, asked)))

    def begin_async(self, parent: Task | None, *, has_leaders: bool) -> AsyncCall:
        self.run_folder()
        leaders = {name: self._followed(name) for name in self.follows if has_leaders}
        if len(leaders) == 1:
            leaders[""] = leaders[self.follows[0]]
        return AsyncCall(parent, leaders)

    def _followed(self, leader: str) -> tuple[int, Task]:
        if (call := async_call.get()) and leader in call.leaders:
            return call.leaders[leader]
        version = self.native.version(leader)
        if leader not in self._latest or self._latest[leader][0] != version:
            self._latest[leader] = version, received(self.native.latest(leader))
        return self._latest[leader]

    def drop_gpu_copies(self, *, of_all: bool) -> None:
        """Weights are usually read once for each version, and their copy is as large as a model."""
        for leader, (version, latest) in list(self._latest.items()):
            if of_all:
                del self._latest[leader]
            elif latest._values is not None and self._versions_read.get(leader) != version:
                self._versions_read[leader] = version
                assert latest._came_as is not None
                self._latest[leader] = version, received(latest._came_as)

    def latest(self, leader: str = "") -> Task:
        return self._followed(leader)[1]

    def version(self, leader: str = "") -> int:
        return self._followed(leader)[0]

    def set_timer(self, seconds: float, name: str = "") -> None:
        self.native.set_timer(seconds, name)

    def cancel_timer(self, name: str = "") -> None:
        self.native.cancel_timer(name)

    def waker(self) -> Callable[[], None]:
        return self.native.waker()

    @property
    def key(self) -> Any:
        return self.native.key()

    def retire(self) -> None:
        self.native.retire()

    def request_commit(self) -> None:
        self.native.request_commit()

    def set_total(self, tasks: int) -> None:
        self.native.set_total(tasks)

    @property
    def is_interrupted(self) -> bool:
        return self.native.is_interrupted()

    @property
    def is_restoring(self) -> bool:
        return self.native.is_restoring()

    @property
    def width(self) -> int:
        return self.native.width()

    def parallel_for(self, count: int, body: Callable[[int], object]) -> None:
        self.native.parallel_for(count, body)

    @property
    def device(self) -> str:
        return "cpu" if self.native.gpu() < 0 else f"cuda:{self.native.gpu()}"

    @property
    def stream(self) -> int:
        return self.native.stream()

    def pace(self) -> None:
        self.native.pace()

    def empty(self, shape: Sequence[int], dtype: Any = "float32") -> Any:
        for_torch = type(dtype).__module__ == "torch"
        if not for_torch:
            import numpy

            dtype = numpy.dtype(dtype)
        tensor = self.native.allocate(type_number(dtype), list(shape))
        tensor.is_writable = True
        return as_torch(tensor) if for_torch else as_array(tensor)

    @property
    def replica(self) -> int:
        return self.native.replica()

    @property
    def replicas(self) -> int:
        return self.native.replicas()

    def all_reduce(self, values: Any) -> Any:
        return _like(values, self.native.all_reduce(to_native(values)))

    def all_gather(self, part: Any) -> Any:
        return _like(part, self.native.all_gather(to_native(part)))

    def broadcast(self, values: Any, root: int = 0) -> Any:
        return _like(values, self.native.broadcast(to_native(values), root))

    @property
    def elapsed(self) -> float:
        return self.native.elapsed()

    @property
    def node(self) -> int:
        return self.native.node()

    def run_folder(self) -> Path:
        if WorkerContext._run_folder is None:
            WorkerContext._run_folder = self.native.output_path(".")
        return WorkerContext._run_folder

    def output_path(self, relative: str | Path) -> Path:
        path = self.run_folder() / relative
        if not Path(os.path.normpath(path)).is_relative_to(self.run_folder()):
            raise ValueError(
                f"output_path() takes a path within the run folder, and {relative} leaves it"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _like(given: Any, result: _native.Tensor) -> Any:
    return as_torch(result).to(given.device) if is_torch(given) else as_array(result)
