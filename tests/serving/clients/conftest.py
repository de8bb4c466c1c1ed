from collections.abc import Iterator
from pathlib import Path

import pytest
from live_run import LiveRun, Start, pipeline_in


@pytest.fixture
def start(tmp_path: Path) -> Iterator[Start]:
    """Starts a run of a file, or of stages in TOML. It is killed after the test."""
    runs = []

    def start_run(stages: str | Path, *flags: object) -> LiveRun:
        file = stages if isinstance(stages, Path) else pipeline_in(tmp_path, stages)
        runs.append(LiveRun(tmp_path, file, flags))
        return runs[-1]

    yield start_run
    for run in runs:
        run.process.kill()
        run.process.wait()
        print(run.log.read_text(errors="replace"))
