"""Runs a pipeline from a process that cannot be forked, as a notebook's or one that uses CUDA."""

import contextlib
import io
import marshal
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from multiprocessing.connection import wait
from types import CodeType
from typing import IO, Any, Self

import cloudpickle

from spillway._exchange import Exchange
from spillway._exchange_stages import Feed, Results
from spillway._failures import PipelineError, RunError
from spillway._pipeline import RunSettings, StageEntry
from spillway._task import Task
from spillway._traits import is_code

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; import spillway._lead as l; l.main(int(sys.argv[1]))"
)


class Driver:
    """`wanted` is the keys of the stage that takes results back, if there is to be one."""

    def __init__(
        self,
        name: str,
        header: dict[str, Any],
        stages: list[StageEntry],
        settings: dict[str, Any],
        wanted: dict[str, Any] | None = None,
    ) -> None:
        _check(settings)
        self._exchange = Exchange(on_failure=self._stop)
        stages = [self._with_feed(*each) for each in stages]
        if wanted is not None and stages:
            keys = {**wanted, "uses": Results(self._exchange.door), "nodes": 0}
            stages.append(("(results)", keys, *stages[-1][2:]))
        self._job = _pickled(name, header, stages, settings)

    def __enter__(self) -> Self:
        self._channel, far_end = multiprocessing.Pipe()
        with far_end:
            self._lead = subprocess.Popen(
                [sys.executable, "-c", _START, str(far_end.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[far_end.fileno()],
                process_group=0,  # Ctrl-C is for the program to answer.
            )
        self._ended, announcement = os.pipe()
        self._watchers = [
            threading.Thread(target=_relay, args=(self._lead.stdout, sys.stdout), daemon=True),
            threading.Thread(target=_relay, args=(self._lead.stderr, sys.stderr), daemon=True),
            threading.Thread(target=_announce_end, args=(self._lead, announcement), daemon=True),
        ]
        for watcher in self._watchers:
            watcher.start()
        self._exchange.open()
        with contextlib.suppress(OSError):  # `wait` will say how it has ended.
            self._channel.send_bytes(self._job)
        del self._job
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._lead.wait()
        assert self._lead.stdin is not None
        self._lead.stdin.close()
        self._exchange.close()
        self._channel.close()
        for watcher in self._watchers:
            watcher.join()
        os.close(self._ended)

    def results(self) -> Iterator[Task]:
        return self._exchange.results(until=[self._channel, self._ended])

    def wait(self) -> dict[str, Any]:
        try:
            wait([self._channel, self._ended])
        except KeyboardInterrupt:
            self._lead.send_signal(signal.SIGINT)
            self._lead.wait()  # It drains. A second interruption stops it at once.
            raise
        outcome = None
        with contextlib.suppress(EOFError, OSError):
            outcome = self._channel.recv() if self._channel.poll() else None
        status = self._lead.wait()
        if self._exchange.failure is not None:
            raise self._exchange.failure
        if isinstance(outcome, Exception):
            raise outcome
        if outcome is None:
            how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            raise RunError(f"the process that led the run has ended {how}")
        if outcome["status"] != "done":
            raise RunError(outcome.get("error", "the run was interrupted"))
        return dict(outcome)

    def _stop(self) -> None:
        self._lead.kill()

    def _with_feed(self, name: str, keys: dict[str, Any], file: str, line: int) -> StageEntry:
        items = keys["uses"]
        is_iterable = isinstance(items, Iterable) or hasattr(items, "__getitem__")
        if is_iterable and not is_code(items) and not isinstance(items, str):
            keys = {**keys, "uses": Feed(self._exchange.door, name)}
            self._exchange.supply(name, items)
        return name, keys, file, line


def _check(settings: dict[str, Any]) -> None:
    known = list(RunSettings.__annotations__)
    types = {"out": (str, os.PathLike), "nodes": int, "cores": int, "memory": str, "resume": bool}
    for name, value in settings.items():
        if name not in known:
            raise TypeError(f"there is no setting {name!r}, only {known}")
        if not isinstance(value, types[name]):  # type: ignore[arg-type]
            raise TypeError(f"{name} cannot be {value!r}")


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """cloudpickle would leave out the name of the code's file, which tracebacks need."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickled(
    name: str, header: dict[str, Any], stages: list[StageEntry], settings: dict[str, Any]
) -> bytes:
    try:
        _Pickler(job := io.BytesIO()).dump((name, header, stages, settings))
        return job.getvalue()
    except Exception:
        for stage, keys, file, line in stages:
            try:
                cloudpickle.dumps(keys)
            except Exception as error:
                raise PipelineError(
                    f'{file}:{line}: stage "{stage}" cannot be sent to its workers: {error}. '
                    "Open files, connections and locks in its `start` or constructor."
                ) from None
        raise


def _announce_end(process: "subprocess.Popen[bytes]", pipe: int) -> None:
    """A pidfd would serve, but conda's Python is built without them."""
    process.wait()
    os.write(pipe, b".")  # Closing is not enough, since a fork of the program may hold it too.
    os.close(pipe)


def _relay(pipe: IO[bytes], stream: IO[str]) -> None:
    """Through Python's own streams, which a notebook shows in its cell."""
    with io.TextIOWrapper(pipe, "utf-8", "backslashreplace") as lines:
        for line in lines:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.write(line)
                stream.flush()
