"""The process that leads a run for a `Driver`, which it does not outlive."""

import fcntl
import os
import pickle
import select
import signal
import sys
from multiprocessing.connection import Connection

from spillway import _host, _native
from spillway._failures import PipelineError, RunError, describe


def main(channel: int) -> None:
    _die_when_input_ends()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.set_inheritable(channel, False)
    driver = Connection(channel)
    driver.send(_lead(driver.recv_bytes()))


def _lead(job: bytes) -> object:
    """The report, or else an exception to raise."""
    try:
        name, header, stages, settings = pickle.loads(job)
    except Exception as error:
        return PipelineError(
            f"its stages cannot be loaded in another process: {describe(error)[1]}"
        )
    try:
        report, folder = _native.lead(
            _host.describe_pipeline(name, header, stages),
            settings.get("out", ""),
            settings.get("nodes", 1),
            settings.get("cores", 0),
            settings.get("memory"),
            settings.get("resume", False),
        )
    except (PipelineError, RunError) as error:
        return error
    except (RuntimeError, OSError) as error:
        return RunError(str(error))
    return {**report, "folder": str(folder)}


def _die_when_input_ends() -> None:
    """The driver writes nothing there. Unlike a parent's death, this is not tied to a thread."""
    descriptor = sys.stdin.fileno()
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([descriptor], [], [], 0)[0]:
        sys.exit(1)
