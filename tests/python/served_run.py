"""A run that listens on loopback, with OpenAI's client for it."""

import contextlib
import json
import re
import signal
import subprocess
import textwrap
import urllib.request

from conftest import eventually


class ServedRun:
    def __init__(self, project, process, log):
        import openai

        self.project, self.process, self._log = project, process, log
        self.url = eventually(self._address)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        eventually(self._is_ready, 120)

    def _address(self):
        assert self.process.poll() is None, self._log.read_text()
        return re.search(r"listening on (\S+:\d+)\n", self._log.read_text())

    def _is_ready(self):
        with contextlib.suppress(OSError):
            return self._address() and self.get("/health") is not None

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=30) as reply:
            return reply.read().decode()

    def status(self):
        return json.loads(self.get("/status"))

    def chat(self, text, **options):
        messages = [{"role": "user", "content": text}]
        return self.client.chat.completions.create(model="m", messages=messages, **options)

    def end(self):
        self.process.terminate()
        assert self.process.wait(60) == 128 + signal.SIGTERM, self._log.read_text()
        return self.project.report()


@contextlib.contextmanager
def serving(project, stages, module="", *flags, source=""):
    """`stages` are lines of TOML, which take from "chat" and end in "model"."""
    (project.folder / "stages.py").write_text(textwrap.dedent(module))
    (project.folder / "p.toml").write_text(
        f"[stages]\nchat = {{ uses = 'openai', with = {{ model = 'm'{source} }} }}\n"
        f"{textwrap.dedent(stages)}\nreplies = {{ uses = 'reply', from = 'model' }}\n"
    )
    words = [*project.command, "run", project.folder / "p.toml", "--out", project.out, *flags]
    with listening(project, words) as run:
        yield run


@contextlib.contextmanager
def listening(project, words):
    log = project.folder / "log"
    with log.open("w") as file:
        process = project.spawn([*words, "--listen", "127.0.0.1:0"], stdout=file)
    try:
        yield ServedRun(project, process, log)
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.kill()
            process.wait(30)
        print(log.read_text())
