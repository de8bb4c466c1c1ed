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
    )


def fused_rate(client: Any, count: int) -> float:
    """As one graph, in which Dask has fused the stages of each task."""
    began = time.monotonic()
    graph: dict[tuple[str, int], Any] = {}
    for index in range(count):
        work: Any = (small_payload, index)
        for _ in range(STAGES):
            work = (forward, work)
        graph[f"chain-{began}", index] = work
    client.get(graph, list(graph))
    return count / (time.monotonic() - began)


def crossing_rate(client: Any, count: int) -> float:
    """Tensors are made on one worker, and go to the other."""
    maker, taker = client.scheduler_info()["workers"]
    began = time.monotonic()
    made = client.map(large_payload, range(count), pure=False, workers=maker)
    wait(client.map(forward, made, pure=False, workers=taker))
    return count / (time.monotonic() - began)


def overhead() -> Figures:
    rates = []
    for processes in (False, True):
        with connect(processes) as client:
            rates += [fused_rate(client, count) for count in (200, 1000)]
    return {"rate": max(rates)}


def tensors() -> Figures:
    with connect(processes=True) as client:
        return {"rate": max(crossing_rate(client, 40) for _ in range(2))}


def start(tasks: str) -> Figures:
    """The caller times the process. Threads start sooner than worker processes do."""
    with connect(processes=False) as client:
        return {"rate": fused_rate(client, int(tasks))}


def main() -> None:
    works: dict[str, Callable[..., Figures]] = {
        "overhead": overhead,
        "tensors": tensors,
        "start": start,
    }
    print(json.dumps(works[sys.argv[1]](*sys.argv[2:])))


if __name__ == "__main__":
    main()
