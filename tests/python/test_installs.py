"""The package as pip installs it, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from conftest import CHECKOUT


def run(*words, **more):
    done = subprocess.run(words, capture_output=True, text=True, **more)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_install(source, folder):
    run(sys.executable, "-m", "venv", "clean")
    run("clean/bin/pip", "install", "--no-compile", source)
    python = folder / "clean/bin/python"
    assert str(folder) in run(python, "-c", "import spillway._native as n; print(n.__file__)")
    assert str(CHECKOUT) not in run(
        "sh", "-c", "ldd clean/lib/*/site-packages/spillway/_native*.so"
    )
    script = shutil.copy(CHECKOUT / "examples/python/squares.py", folder)
    assert run(python, script) == f"{sum(n * n for n in range(1000))}\n"
    (folder / "mine.py").write_text("def three(): return range(3)")
    (folder / "p.toml").write_text(
        "stages.three = { uses = 'python:mine:three', nodes = 1 }\n"
        "stages.sink = { uses = 'jsonl', from = 'three', with.path = 'rows' }"
    )
    run("clean/bin/spillway", "run", "p.toml", "--nodes=2", "--out=out")
    assert len((folder / "out/rows").read_text().splitlines()) == 3


@pytest.mark.skipif("SPILLWAY_SLOW_TESTS" not in os.environ, reason="set SPILLWAY_SLOW_TESTS")
def test_the_wheel(tmp_path):
    run(CHECKOUT / "dev", "wheel")
    wheels = (CHECKOUT / "build/packages").glob("spillway-*.whl")
    check_install(max(wheels, key=os.path.getmtime), tmp_path)


@pytest.mark.skipif("SPILLWAY_SLOW_TESTS" not in os.environ, reason="set SPILLWAY_SLOW_TESTS")
def test_a_git_url(tmp_path, monkeypatch):
    # As in `./dev wheel`, so that ccache has most of it.
    monkeypatch.setenv("CXX", "c++")
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", "ccache")
    monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON")
    monkeypatch.setenv("CCACHE_NOHASHDIR", "1")
    for name in ("TMPDIR", "CCACHE_BASEDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    check_install(f"git+{CHECKOUT.as_uri()}", tmp_path)
