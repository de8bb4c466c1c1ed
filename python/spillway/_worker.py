"""Makes a fresh fork fit to run one stage."""

import asyncio
import contextlib
import faulthandler
import gc
import io
import math
import os
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from spillway import _native
from spillway._recipe import Recipe

USER_CHOSE_THREADS = "OMP_NUM_THREADS" in os.environ
USER_CHOSE_BLAS_THREADS = USER_CHOSE_THREADS or "OPENBLAS_NUM_THREADS" in os.environ

_loop: asyncio.AbstractEventLoop
node_cores: set[int] = set()


def prepare(recipe: Recipe) -> None:
    """On the worker's main thread, which no lane has pinned or made to give way."""
    global _loop
    # A crash would lose what is buffered.
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(n, "w", False), "utf-8", "backslashreplace", write_through=True)
        for n in (1, 2)
    )
    faulthandler.enable(all_threads=False)
    gc.freeze()  # A collection of all that was imported would copy its pages and delay a step.
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if (value := _native.getenv(name)) is not None:
            os.environ[name] = value
    node_cores.update(os.sched_getaffinity(0))
    _limit_threads(math.ceil(recipe.keys.get("width", 1)))
    _draw_seeds()
    _loop = asyncio.new_event_loop()
    threading.Thread(target=_loop.run_forever, name="spillway-async", daemon=True).start()


def submit(work: Coroutine[Any, Any, Any]) -> Future[Any]:
    return asyncio.run_coroutine_threadsafe(work, _loop)


def _limit_threads(count: int) -> None:
    if USER_CHOSE_THREADS:
        return
    os.environ["OMP_NUM_THREADS"] = str(count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)
    if not USER_CHOSE_BLAS_THREADS:
        os.environ["OPENBLAS_NUM_THREADS"] = str(count)
        with contextlib.suppress(ImportError):  # Only the wheel depends on it.
            import threadpoolctl

            threadpoolctl.threadpool_limits(count, "blas")


def _draw_seeds() -> None:
    """Or every worker would draw the same numbers. Python's own `random` sees to itself."""
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
