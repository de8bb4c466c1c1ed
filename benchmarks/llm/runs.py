"""Starts the programs of pipelines.py, and calls those that serve."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Reply:
    status: int
    sent: float
    text: str = ""
    token_times: list[float] = field(default_factory=list)
    is_whole: bool = False


class Run:
    def __init__(self, job: str, model: str, out: Path, *flags: str, **variables: object) -> None:
        self.out, self._log = out, out.with_suffix(".log")
        words = [sys.executable, str(Path(__file__).with_name("pipelines.py")), job, model]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*words, "--out", str(out), *flags],
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdout=log,
                stderr=log,
            )
        self.port = 0

    def wait_for(self, condition: Callable[[], Any]) -> Any:
        while not (found := condition()):
            if self.process.poll() is not None:
                raise RuntimeError(f"the run has ended:\n{self._log.read_text()}")
            time.sleep(0.05)
        return found

    def await_service(self) -> None:
        address = self.wait_for(lambda: re.search(r"listening on \S+:(\d+)", self._log.read_text()))
        self.port = int(address[1])
        self.wait_for(lambda: self.chat("Hello", 2).status == 200)

    def chat(self, text: str, tokens: int) -> Reply:
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}
        body |= {"stream": True, "temperature": 0, "ignore_eos": True}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as server:
            sent = time.monotonic()
            server.request("POST", "/v1/chat/completions", json.dumps(body))
            response = server.getresponse()
            reply = Reply(response.status, sent)
            for line in response:
                if line.startswith(b"data: {") and "choices" in (event := json.loads(line[6:])):
                    reply.token_times.append(time.monotonic())
                    reply.text += event["choices"][0]["delta"]["content"]
                reply.is_whole |= line.startswith(b"data: [DONE]")
        return reply

    def updates(self) -> list[float]:
        """When each version was published."""
        path = self.out / "updates"
        return list(map(float, path.read_text().split())) if path.exists() else []

    def mebibytes(self) -> float:
        """Of all its processes, with shared pages counted once."""
        total, pending = 0, [str(self.process.pid)]
        while pending:
            own = Path("/proc", pending.pop())
            total += int((own / "smaps_rollup").read_text().partition("Pss:")[2].split()[0])
            pending += [
                id for each in own.glob("task/*/children") for id in each.read_text().split()
            ]
        return total / 1024

    def report(self) -> Any:
        """Once it has ended well, or as it was told to."""
        if self.process.wait() not in (0, 143):
            raise RuntimeError(f"the run has failed:\n{self._log.read_text()}")
        return json.loads((self.out / "report.json").read_text())


@contextlib.contextmanager
def running(job: str, model: str, *flags: str, **variables: object) -> Iterator[Run]:
    serves = job.startswith("serve")
    with tempfile.TemporaryDirectory() as folder:
        listen = ["--listen=127.0.0.1:0"] if serves else []
        run = Run(job, model, Path(folder, "run"), *listen, *flags, **variables)
        try:
            if serves:
                run.await_service()
            yield run
        finally:
            run.process.terminate()
            run.process.wait()
