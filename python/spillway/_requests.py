"""The field that ties a task to an HTTP request."""

from collections.abc import Container, Mapping
from typing import Any


def is_runtimes(name: str, value: object) -> bool:
    return name == "request" and type(value) is dict and "number" in value


def request_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """Empty for a task that serves none."""
    request: Any = values.get("request")
    return request if is_runtimes("request", request) else {}


def note_set_anew(values: dict[str, Any], names: Container[str]) -> None:
    """A reply leaves out the request's own inputs, which these no longer are, even if equal."""
    request = request_of(values)
    if type(request.get("inputs")) is dict:
        kept = {name: each for name, each in request["inputs"].items() if name not in names}
        values["request"] = {**request, "inputs": kept}
