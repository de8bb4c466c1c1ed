"""The benchmarks' work on Dask. Prints its figures as one line of JSON.

usage: dask_peer.py overhead | tensors | start TASKS
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

from distributed import Client, wait

STAGES = 4
TENSOR_BYTES = 16 << 20

Figures = dict[str, float]


def forward(payload: object) -> object:
    return payload


def small_payload(_index: int) -> bytes:
    return bytes(64)


def large_payload(_index: int) -> object:
    import numpy as np  # A small run should not pay for loading it.

    return np.ones(TENSOR_BYTES, np.uint8)


def connect(processes: bool) -> Any:
    return Client(
        processes=processes,
        n_workers=2 if processes else 1,
        threads_per_worker=1 if processes else 2,
        dashboard_address=None,
        host="127.0.0.1",
    )


def tasks_per_second(client: Any, make: Callable[[int], object], count: int, apart: bool) -> float:
    """With `apart`, the stages run on another worker than the source."""
    workers = list(client.scheduler_info()["workers"]) if apart else [None, None]
    began = time.monotonic()
    futures = client.map(make, range(count), pure=False, workers=workers[0])
    for _ in range(STAGES):
        futures = client.map(forward, futures, pure=False, workers=workers[1])
    wait(futures)
    return count / (time.monotonic() - began)


def overhead() -> Figures:
    rates = []
    for processes in (False, True):
        with connect(processes) as client:
            rates += [tasks_per_second(client, small_payload, count, False) for count in (100, 500)]
    return {"rate": max(rates)}


def tensors() -> Figures:
    with connect(processes=True) as client:
        return {"rate": max(tasks_per_second(client, large_payload, 40, True) for _ in range(2))}


def start(tasks: str) -> Figures:
    """The caller times the process. Threads start sooner than worker processes do."""
    with connect(processes=False) as client:
        return {"rate": tasks_per_second(client, small_payload, int(tasks), False)}


def main() -> None:
    works: dict[str, Callable[..., Figures]] = {
        "overhead": overhead,
        "tensors": tensors,
        "start": start,
    }
    print(json.dumps(works[sys.argv[1]](*sys.argv[2:])))


if __name__ == "__main__":
    main()
