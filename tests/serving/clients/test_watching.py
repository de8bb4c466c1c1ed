"""The page in a browser, the metrics in promtool, and the timeline."""

import json
import re
import shutil
import subprocess
from collections import Counter, defaultdict
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path

import pytest
from live_run import SOURCES, Start, eventually, model, pipeline_in, spillway

ODD_NAMES = ["<script>", "</script><img src=x onerror=alert(1)>", 'q"uo\\te é']


def chain(names: list[str], count: int = 200) -> str:
    text = f"[stages.source]\nuses = 'arrivals'\nwith = {{ count = {count} }}\n"
    for before, name in pairwise(["source", *names]):
        text += f"[stages.'{name}']\nuses = 'burn'\nwith = {{ ms = 0.2 }}\nfrom = '{before}'\n"
    return text


class Page(HTMLParser):
    """The document after its script has run for a few seconds of virtual time."""

    def __init__(self, url: str, folder: Path) -> None:
        super().__init__()
        self.tags: Counter[str] = Counter()
        self.texts: list[str] = []
        self.last_tag = ""
        flags = "--no-sandbox --no-proxy-server --virtual-time-budget=2500 --enable-logging=stderr"
        line = ["chromium-headless-shell", *flags.split(), f"--user-data-dir={folder}/browser"]
        line += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--dump-dom", url]
        shown = subprocess.run(line, capture_output=True, text=True, check=True, timeout=40)
        assert "CONSOLE" not in shown.stderr, shown.stderr
        self.feed(shown.stdout)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.tags[tag] += 1
        self.last_tag = tag

    def handle_data(self, data: str) -> None:
        if self.last_tag not in ("script", "style"):
            self.texts.append(data)


@pytest.mark.parametrize("stages", [4, 40])
def test_the_live_page_and_the_report_show_every_stage(
    start: Start, tmp_path: Path, stages: int
) -> None:
    names = ODD_NAMES + [f"stage {number}" for number in range(stages - 4)]
    run = start(chain(names, 10**9), "--nodes", 2, "--set", "stages.'<script>'.deadline=9s")
    eventually(lambda: "bottleneck" in run.status())
    live = Page(run.url, tmp_path)
    run.process.kill()

    out = tmp_path / "ended"
    file = pipeline_in(tmp_path, chain(names, 20) + "deadline = '9s'")
    assert spillway("run", file, "--out", out, "--nodes", 2).returncode == 0
    ended = Page((out / "report.html").as_uri(), tmp_path)

    for page, status in ((live, "running"), (ended, "done")):
        assert {*names, status, "node 0 cpu", "node 1 cpu"} <= set(page.texts)
        assert (page.tags["script"], page.tags["img"]) == (2, 0)
        assert (page.tags["tr"], page.tags["circle"]) == (stages + 1, stages)
        assert any(text.endswith(" of 9 s") for text in page.texts)
    assert json.loads((out / "report.json").read_text())["bottleneck"]["reason"] in ended.texts


def test_the_page_shows_failures_and_models(start: Start, tmp_path: Path) -> None:
    run = start(model("m", "work uses = 'obliging'")).ready()
    assert run.infer("m", do="fail")[0] == 500
    run.end()
    page = Page((run.out / "report.html").as_uri(), tmp_path)
    assert {"<b>out of order</b>", "Models", "m"} <= set(page.texts)


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_metrics_are_clean_and_have_all_that_the_dashboard_asks(start: Start) -> None:
    stages = chain(ODD_NAMES) + model("m", "work uses = 'pass'; deadline = '5s'; share = 0.1")
    run = start(stages).ready()
    assert [run.infer("m")[0] for _ in range(3)] == [200] * 3
    wanted = [
        b'spillway_stage_completed_tasks_total{stage="q\\"uo\\\\te \xc3\xa9"} 200\n',
        b'spillway_stage_latency_seconds_bucket{stage="work",le="60"} 3\n',
        b'spillway_model_requests_total{model="m",code="200"} 3\n',
        b'spillway_model_deadline_seconds{model="m"} 5\n',
    ]
    eventually(lambda: all(line in run.call("/metrics")[1] for line in wanted))
    text = run.call("/metrics")[1]
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")

    dashboard = (SOURCES / "deploy/grafana-dashboard.json").read_text()
    names = re.compile(r"spillway_\w+")
    assert set(names.findall(dashboard)) <= set(names.findall(text.decode()))
    queries = [query for panel in json.loads(dashboard)["panels"] for query in panel["targets"]]
    rules = [
        {"record": "r", "expr": each["expr"].replace("$__rate_interval", "1m")} for each in queries
    ]
    (run.out / "rules").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", "--lint=none", run.out / "rules"], check=True)


@pytest.mark.parametrize("command", ["run", "sim"])
def test_the_timeline_has_every_step(tmp_path: Path, command: str) -> None:
    out = tmp_path / "out"
    file = pipeline_in(tmp_path, chain(ODD_NAMES))
    assert spillway(command, file, "--out", out, "--nodes", 2, "--trace").returncode == 0
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    steps: Counter[str] = Counter()
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        steps[event["name"]] += event["args"]["tasks"]
        began, length = round(1000 * event["ts"]), round(1000 * event["dur"])
        tracks[event["pid"], event["tid"]] += [began, began + length]
    assert steps == dict.fromkeys(["source", *ODD_NAMES], 200)
    assert all(times == sorted(times) for times in tracks.values()), "Perfetto drops overlaps"
    named = {
        (event["pid"], event["tid"]): event["args"]["name"]
        for event in events
        if event["ph"] == "M"
    }
    assert set(tracks) <= set(named) and {"node 0", "node 1"} <= set(named.values())

    report = json.loads((out / "report.json").read_text())
    held = sum(device["owned_seconds"] + device["borrowed_seconds"] for device in report["devices"])
    assert held > 0 and (out / "report.html").exists()
    if command == "sim":
        busy = sum(report["stages"][name]["busy_seconds"] for name in ODD_NAMES)
        assert held * report["cores"] / 2 == pytest.approx(busy, rel=0.1)
