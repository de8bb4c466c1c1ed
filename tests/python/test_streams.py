"""Streamed replies and the source `openai`, with stages that stand in for a model."""

import json
import os
import signal
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import eventually
from served_run import serving

openai = pytest.importorskip("openai")

# A request says how many pieces it wants. While the file `hold` exists, the fourth does not come.
STAGES = """
    import asyncio, os, time, spillway
    from pathlib import Path

    def note(text):
        with open("notes", "a") as notes:
            notes.write(f"{text}\\n")

    def piece(task, number):
        if task.get("user") == "fails" and number == 3:
            raise OSError("the disk is gone")
        own = os.getpid() if task.get("user") == "differs" else ""
        return f"{number}{own} " + " " * 30_000 * (task.get("user") == "large")

    def plain(task, ctx):
        note(f"began {os.getpid()} {ctx.node}")
        try:
            for number in range(int(task["messages"][0]["content"])):
                while number == 3 and Path("hold").exists():
                    yield spillway.WaitUntil(ctx.elapsed + 0.01)
                note("made")
                yield piece(task, number)
        finally:
            note("ended")

    async def waiting(task, ctx):
        note(f"began {os.getpid()} {ctx.node}")
        try:
            for number in range(int(task["messages"][0]["content"])):
                while number == 3 and Path("hold").exists():
                    await asyncio.sleep(0.01)
                note("made")
                yield piece(task, number)
        finally:
            note("ended")

    def uneven(task):
        time.sleep(0.02 * (int(task["value"]) % 3 == 0))
        return None if int(task["value"]) % 5 == 4 else task
"""
both_kinds = pytest.mark.parametrize("kind", ["plain", "waiting"])


def model(kind, keys=""):
    return f"model = {{ uses = 'python:stages:{kind}', from = 'chat'{keys} }}"


def notes(word):
    lines = Path("notes").read_text().splitlines() if Path("notes").exists() else []
    return [line.split()[1:] for line in lines if line.startswith(word)]


def texts(stream):
    return (text for chunk in stream if (text := chunk.choices[0].delta.content))


def counted(end, start=0):
    return [f"{number} " for number in range(start, end)]


@both_kinds
def test_pieces_come_as_they_are_made_and_a_caller_that_hangs_up_frees_the_work(project, kind):
    with serving(project, model(kind), STAGES) as run:
        assert run.chat("5").choices[0].message.content == "0 1 2 3 4 "
        Path("hold").touch()
        with run.chat("5", stream=True) as stream:
            pieces = texts(stream)
            assert [next(pieces) for _ in range(3)] == counted(3)
        eventually(lambda: len(notes("ended")) == 2)
        assert len(notes("made")) == 8
        Path("hold").unlink()
        assert list(texts(run.chat("5", stream=True))) == counted(5)
        report = run.end()
    assert report["models"]["m"]["requests"] == {"200": 2, "499": 1}
    assert report["stages"]["model"]["failed"] == 0


@both_kinds
def test_a_caller_that_does_not_read_holds_up_its_own_step_alone(project, kind):
    keys = ", concurrency = 4" if kind == "waiting" else ", instances = 2"
    with serving(project, model(kind, keys), STAGES) as run:
        stream = run.chat("3000", stream=True, user="large")
        made = 0
        while made != (made := len(notes("made"))):
            time.sleep(1)
        assert made < 1500
        assert run.chat("2").choices[0].message.content == "0 1 "
        assert [text.strip() for text in texts(stream)] == [str(each) for each in range(3000)]


def test_pieces_keep_their_order_through_a_filter_on_two_nodes(project):
    stages = """
        words = { uses = 'python:stages:waiting', from = 'chat', nodes = [1], concurrency = 4 }
        model = { uses = 'python:stages:uneven', from = 'words' }"""
    wanted = [f"{number} " for number in range(40) if number % 5 != 4]
    with serving(project, stages, STAGES, "--nodes=2") as run, ThreadPoolExecutor(3) as callers:
        replies = callers.map(lambda _: list(texts(run.chat("40", stream=True))), range(3))
        assert list(replies) == [wanted] * 3


@both_kinds
def test_a_failure_after_the_first_piece_ends_the_stream_with_an_error(project, kind):
    with serving(project, model(kind), STAGES) as run:
        got = []
        with pytest.raises(openai.APIError, match="the disk is gone"):
            got.extend(texts(run.chat("9", stream=True, user="fails")))
        assert got == counted(3)
        with pytest.raises(openai.InternalServerError, match="the disk is gone"):
            run.chat("9", user="fails")


@pytest.mark.parametrize("user", ["same", "differs"])
def test_a_recovery_continues_a_stream_or_ends_it_and_never_repeats_it(project, user):
    with serving(project, model("waiting", ", nodes = [1]"), STAGES, "--nodes=2") as run:
        Path("hold").touch()
        pieces = texts(run.chat("6", stream=True, user=user))
        assert len([next(pieces) for _ in range(3)]) == 3
        os.kill(int((project.out / "nodes/1.pid").read_text()), signal.SIGKILL)
        eventually(lambda: len(notes("began")) == 2)
        Path("hold").unlink()
        if user == "same":
            assert list(pieces) == counted(6, 3)
        else:
            with pytest.raises(openai.APIError):
                next(pieces)


def test_mistakes_get_openais_errors_which_name_the_cause(project):
    with serving(project, model("plain"), STAGES, source=", honours = ['mood']") as run:
        assert [each.id for each in run.client.models.list()] == ["m"]
        assert run.chat("1", n=1, tools=[], extra_body={"mood": "calm"}).choices
        create, message = run.client.chat.completions.create, {"role": "user", "content": "1"}
        with pytest.raises(openai.NotFoundError, match='no model "gpt", only "m"') as refusal:
            create(model="gpt", messages=[message])
        assert refusal.value.code == "model_not_found"
        for wrong, cause in [
            ({"messages": [message | {"role": "robot"}]}, r'messages\[0\].role is "robot"'),
            ({"messages": []}, '"messages" must be a list'),
            ({"messages": [message | {"content": [{"type": "image_url"}]}]}, "image_url"),
            ({"messages": [message | {"content": "x"}]}, "invalid literal"),
            ({"temperature": 0.5}, '"temperature" is not supported'),
            ({"response_format": {"type": "json_object"}}, '"response_format" is not supported'),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                create(**{"model": "m", "messages": [message], **wrong})
        with pytest.raises(urllib.error.HTTPError) as broken:
            urllib.request.urlopen(f"{run.url}/v1/completions", b'{"prompt": ')
        assert json.load(broken.value)["error"]["type"] == "invalid_request_error"


def test_an_inference_streams_every_task(project):
    module = "def count(task):\n    yield from ({'n': n} for n in range(task['up_to']))"
    stages = f"""
        calls = {{ uses = 'http', with.model = 'count' }}
        count = {{ uses = 'python:stages:count', from = 'calls' }}
        answers = {{ uses = 'reply', from = 'count' }}
        {model("count")}"""
    body = json.dumps({"inputs": [], "parameters": {"up_to": 4}}).encode()
    with serving(project, stages, module) as run:
        with urllib.request.urlopen(f"{run.url}/v2/models/count/infer_stream", body) as reply:
            events = [json.loads(line[6:]) for line in reply if line.startswith(b"data: {")]
    assert [each["parameters"]["n"] for each in events] == [0, 1, 2, 3]
