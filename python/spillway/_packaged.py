"""The built-in stages that are written in Python. `runtime/planning/table_stages.cpp` lists them too."""

import importlib
import importlib.util
import shlex
import sys
from pathlib import Path
from typing import Any

from spillway._failures import PipelineError

_FORMATS = {
    "parquet": "_parquet_files:Parquet",
    "csv": "_text_files:Csv",
    "json": "_text_files:JsonLines",
    "webdataset": "_binary_files:WebDataset",
    "binary_files": "_binary_files:BinaryFiles",
}
_STAGES = {
    "write_parquet": "_parquet_sink:Writer",
    "write_parquet:publish": "_parquet_sink:Publisher",
    "onnx": "_onnx_stage:Onnx",
    "skipped": "_skipped:SkippedSource",
}


def load(uses: str, folder: Path) -> Any:
    name, _, role = uses.partition(":")
    if uses == "generate":
        base = _member("_generate_stage:Generate")
        return type(name, (base,), {"__module__": __name__, "folder": folder})
    if name != "skipped":
        expect_installed("onnxruntime" if name == "onnx" else "pyarrow")
    if uses in _STAGES:
        return _member(_STAGES[uses])
    if name not in _FORMATS or role not in ("", "list"):
        raise PipelineError("there is no such stage")
    bases = _member(f"_table_sources:{'Lister' if role else 'Reader'}"), _member(_FORMATS[name])
    return type(name, bases, {"__module__": __name__})


def expect_installed(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise PipelineError(
            f"it needs {library}. Install that with: {shlex.quote(sys.executable)} -m pip install "
            f"{library}"
        )


def _member(name: str) -> Any:
    module, _, member = name.partition(":")
    return getattr(importlib.import_module(f"spillway.{module}"), member)
