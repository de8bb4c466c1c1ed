"""The benchmarks' work on Ray. Prints its figures as one line of JSON.

usage: ray_peer.py overhead | latency | tensors | serving TRACE SECONDS
"""

import json
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import ray
from ray.dag import InputNode

STAGES = 4
SMALL_PAYLOAD = bytes(64)
TENSOR_BYTES = 16 << 20

Figures = dict[str, float]


def burn(seconds: float) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


class Stage:
    def forward(self, payload: object) -> object:
        return payload

    def infer(self) -> float:
        burn(0.005)
        return time.monotonic()

    def give_way(self) -> None:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))

    def train(self, begin: float, end: float) -> int:
        """Takes its steps in one call, so that Ray costs them nothing."""
        sleep_until(begin)
        steps = 0
        while time.monotonic() < end:
            burn(0.020)
            steps += 1
        return steps


@contextmanager
def actors(count: int) -> Iterator[list[Any]]:
    made = [ray.remote(num_cpus=0, enable_task_events=False)(Stage).remote() for _ in range(count)]
    ray.get([each.forward.remote(None) for each in made])
    yield made
    for each in made:
        ray.kill(each)


@contextmanager
def actor_chain() -> Iterator[Callable[[object], Any]]:
    with actors(STAGES) as stages:

        def submit(payload: object) -> object:
            for stage in stages:
                payload = stage.forward.remote(payload)
            return payload

        yield submit


@contextmanager
def compiled_chain(window: int, payload_bytes: int) -> Iterator[Callable[[object], Any]]:
    with actors(STAGES) as stages:
        with InputNode() as node:
            for stage in stages:
                node = stage.forward.bind(node)
        graph = node.experimental_compile(
            _max_inflight_executions=window + 1, _buffer_size_bytes=payload_bytes + 4096
        )
        yield graph.execute
        graph.teardown()


def tasks_per_second(submit: Callable[[object], Any], payload: object, window: int) -> float:
    def run_for(seconds: float) -> float:
        began = time.monotonic()
        under_way: deque[Any] = deque()
        count = 0
        while time.monotonic() < began + seconds:
            under_way.append(submit(payload))
            count += 1
            if len(under_way) >= window:
                ray.get(under_way.popleft())
        while under_way:
            ray.get(under_way.popleft())
        return count / (time.monotonic() - began)

    run_for(0.5)
    return run_for(1.5)


def report(figures: Figures) -> NoReturn:
    """Ray's processes end with the namespace that the benchmark has put them in."""
    print(json.dumps(figures), flush=True)
    os._exit(0)


def actors_rate(payload: object, windows: list[int]) -> float:
    with actor_chain() as submit:
        return max(tasks_per_second(submit, payload, window) for window in windows)


def overhead() -> Figures:
    """Each way with the number of tasks in flight that suits it."""
    compiled = 0.0
    for window in (1, 8, 64):
        with compiled_chain(window, len(SMALL_PAYLOAD)) as submit:
            compiled = max(compiled, tasks_per_second(submit, SMALL_PAYLOAD, window))
    return {"actors": actors_rate(SMALL_PAYLOAD, [8, 64]), "compiled": compiled}


def tensors() -> NoReturn:
    """A graph that has passed tensors hangs in its teardown, so it comes last and gets none."""
    payload = np.ones(TENSOR_BYTES, np.uint8)
    plain = actors_rate(payload, [2, 4])
    with compiled_chain(3, TENSOR_BYTES) as submit:
        compiled = max(tasks_per_second(submit, payload, window) for window in (1, 3))
        report({"actors": plain, "compiled": compiled})


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))


def spin_until(moment: float) -> None:
    while time.monotonic() < moment:
        os.sched_yield()


def busy_seconds_of_host() -> float:
    with open("/proc/stat") as stat:
        user, nice, system = map(int, stat.readline().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


def latency() -> Figures:
    """A task a millisecond, timed from when it was due, with the better way of waiting for that."""
    outcomes = []
    with compiled_chain(1, len(SMALL_PAYLOAD)) as submit:
        tasks_per_second(submit, SMALL_PAYLOAD, 1)
        for wait_until in (sleep_until, spin_until):
            began, busy = time.monotonic(), busy_seconds_of_host()
            latencies = []
            for index in range(2000):
                due = began + index / 1000
                wait_until(due)
                ray.get(submit(SMALL_PAYLOAD))
                latencies.append(time.monotonic() - due)
            cores = (busy_seconds_of_host() - busy) / (time.monotonic() - began)
            outcomes.append((1000 * statistics.median(latencies), cores))
    p50_ms, cores = min(outcomes)
    return {"p50_ms": p50_ms, "cores": cores}


def serving(trace: str, seconds: str) -> Figures:
    """For each core, an actor that serves, and one that trains at the lowest priority."""
    with open(trace) as lines:
        arrivals = [float(line) for line in list(lines)[1:]]
    with actors(2) as trainers, actors(2) as servers:
        ray.get([each.give_way.remote() for each in trainers])
        ray.get([each.infer.remote() for each in servers * 10])
        begin = time.monotonic() + 0.5
        steps = [each.train.remote(begin, begin + float(seconds)) for each in trainers]
        answers = []
        for index, arrival in enumerate(arrivals):
            sleep_until(begin + arrival)
            answers.append(servers[index % len(servers)].infer.remote())
        latencies = np.array(ray.get(answers)) - begin - np.array(arrivals)
        return {
            "steps_per_second": sum(ray.get(steps)) / float(seconds),
            "p99_ms": 1000 * float(np.quantile(latencies, 0.99)),
        }


def main() -> None:
    works: dict[str, Callable[..., Figures]] = {
        "overhead": overhead,
        "latency": latency,
        "tensors": tensors,
        "serving": serving,
    }
    ray.init(
        num_cpus=2,
        num_gpus=0,
        object_store_memory=2 << 30,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=os.getcwd(),
    )
    report(works[sys.argv[1]](*sys.argv[2:]))


if __name__ == "__main__":
    main()
