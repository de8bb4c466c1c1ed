"""A worker's event loop. It runs on the main thread, between calls and while one awaits it."""

import asyncio
import enum
import secrets
import select
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from spillway import _native

Result = TypeVar("Result")
_MOST_UNTAKEN = 16


class _Caller(enum.IntEnum):
    """As the runtime's `caller_state`."""

    WAITS = 0
    IS_BEHIND = 1
    HAS_GONE = 2


@dataclass
class _Step:
    task: asyncio.Task[Any]
    caller: _Caller = _Caller.WAITS


class EventLoop:
    """It is made only once a stage has a use for it."""

    def __init__(self, call_socket: int, news_socket: int) -> None:
        self._news_socket = news_socket
        self._outputs_untaken = 0
        self._has_room = asyncio.Event()
        self._socket = call_socket
        self._calls = select.poll()
        self._calls.register(call_socket, select.POLLIN)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._steps: dict[int, _Step] = {}
        self._questions: dict[int, asyncio.Future[list[_native.Task]]] = {}

    def await_call(self) -> None:
        """Signal handlers run meanwhile too."""
        if self._loop is None:
            self._calls.poll()
            return
        self._loop.run_forever()
        while not self._calls.poll(0):  # The stage has stopped the loop itself.
            self._loop.run_forever()

    async def pass_on(self, rest: _native.Completion) -> None:
        """Sends a step's outputs so far, and waits while the next stage or its caller has no room."""
        self._outputs_untaken += 1
        rest.pass_on()
        step = self._steps[rest.number]
        while self._outputs_untaken >= _MOST_UNTAKEN or step.caller is _Caller.IS_BEHIND:
            self._has_room.clear()
            await self._has_room.wait()

    def _take_feedback(self) -> None:
        if (news := _native.await_feedback()) is None:
            self._outputs_untaken -= 1
        elif (step := self._steps.get(news[0])) and step.caller is not _Caller.HAS_GONE:
            step.caller = _Caller(news[1])
            if step.caller is _Caller.HAS_GONE:
                step.task.cancel()
        self._has_room.set()

    def begin(self, work: Coroutine[Any, Any, object], rest: _native.Completion) -> None:
        number = rest.number
        step = self._steps[number] = _Step(self._made().create_task(work))
        step.task.add_done_callback(lambda _: self._steps.pop(number))

    def is_unwanted(self, rest: _native.Completion) -> bool:
        return self._steps[rest.number].caller is _Caller.HAS_GONE

    async def ask(
        self, rest: _native.Completion, stage: str, asked: _native.Task
    ) -> list[_native.Task]:
        # An answer that was meant for an earlier worker must fit no question of this one.
        number = secrets.randbits(62)
        answer = self._questions[number] = asyncio.get_running_loop().create_future()
        try:
            rest.ask(stage, asked, number)
            return await answer
        finally:
            del self._questions[number]

    def hear_answer(self, number: int, outcome: list[_native.Task] | Exception) -> None:
        if (answer := self._questions.get(number)) is None or answer.done():
            return
        if isinstance(outcome, Exception):
            answer.set_exception(outcome)
        else:
            answer.set_result(outcome)

    def finish(self, work: Coroutine[Any, Any, Result]) -> Result:
        return self._made().run_until_complete(work)

    def call_inside(self, function: Callable[[], Result]) -> Result:
        """For code that makes clients, which look for the running loop."""

        async def inside() -> Result:
            return function()

        try:
            return self.finish(inside())
        except RuntimeError as error:
            if not ("running event loop" in str(error) or "running" in str(error).split()[-1:]):
                raise
        return function()  # It runs a loop itself.

    def close(self) -> None:
        """As `asyncio.run` ends."""
        if (loop := self._loop) is not None and not loop.is_closed():
            tasks = asyncio.all_tasks(loop)
            for task in tasks:
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks, timeout=5))
            loop.run_until_complete(loop.shutdown_asyncgens())

    def _made(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._loop.add_reader(self._socket, self._loop.stop)
            self._loop.add_reader(self._news_socket, self._take_feedback)
        asyncio.set_event_loop(self._loop)
        return self._loop
