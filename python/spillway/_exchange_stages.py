"""The run's end of an `Exchange`."""

import pickle
import select
from collections.abc import Iterator
from multiprocessing.connection import Client, Connection

from spillway._context import Context
from spillway._exchange import END, Door
from spillway._task import Task
from spillway._traits import traits

_MOST_AT_ONCE = 64
_MOST_BYTES_AT_ONCE = 1 << 20


class _Connected:
    def __init__(self, door: Door) -> None:
        self._door = door

    def start(self, ctx: Context) -> None:
        self._folder = ctx.output_path(".")
        self._commits = self._connect("commits")

    def _connect(self, *hello: object) -> Connection:
        connection = Client(self._door.address, "AF_UNIX", self._door.key)
        connection.send(hello)
        return connection

    def _tell_commits(self) -> None:
        from spillway import _native

        self._commits.send(_native.committed_in(self._folder))


@traits(only_waits=True)
class Feed(_Connected):
    def __init__(self, door: Door, source: str) -> None:
        super().__init__(door)
        self._source = source
        self._position = 0

    def produce(self, ctx: Context) -> Iterator[None]:
        program = self._connect("feed", self._source, self._position)
        arrivals = select.poll()
        arrivals.register(program, select.POLLIN)
        while True:
            count = size = 0
            # It must pause now and then, to be saved or drained.
            while count < _MOST_AT_ONCE and size < _MOST_BYTES_AT_ONCE:
                if not arrivals.poll(0 if count else 100):
                    break
                if (packed := program.recv_bytes()) == END:
                    return
                ctx.emit(pickle.loads(packed))
                self._position += 1
                count, size = count + 1, size + len(packed)
            yield None

    def save(self) -> int:
        self._tell_commits()
        return self._position

    def restore(self, position: int) -> None:
        self._position = position


@traits(only_waits=True, batch=256)
class Results(_Connected):
    def start(self, ctx: Context) -> None:
        super().start(ctx)
        self._program = self._connect("results")

    def step(self, tasks: list[Task]) -> None:
        # Protocol 5 would leave the program's arrays read-only.
        self._program.send_bytes(pickle.dumps(tasks, 4))
        self._program.recv_bytes()  # So that none is committed before it has been taken.

    def save(self) -> None:
        self._tell_commits()

    def restore(self, state: None) -> None:
        pass
