"""The `spillway` command."""

import os
import sys

from spillway._host import run_command


def main() -> int:
    return run_command(None, [os.path.abspath(sys.argv[0])], sys.argv)


if __name__ == "__main__":
    sys.exit(run_command(None, [sys.executable, "-m", "spillway"], ["spillway", *sys.argv[1:]]))
