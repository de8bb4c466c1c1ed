"""A task's values, to and from the runtime's fields and tensors."""

from collections.abc import Mapping
from typing import Any

from spillway import _native
from spillway._tensors import as_array, is_tensor, is_torch, to_native
from spillway._trees import flatten, holds_tensor, rebuild

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def unpack(task: _native.Task) -> dict[str, Any]:
    values = task.fields()
    tensors = task.tensors()
    for name in [name[:-1] for name in tensors if name.endswith("/")]:
        values[name] = rebuild(name, tensors)
    for name, tensor in tensors.items():
        values[name] = as_array(tensor)
    return values


def pack(
    values: Mapping[str, Any], parent: _native.Task | None, *, inherits: bool = False
) -> _native.Task:
    fields = parent.fields() if inherits and parent is not None else {}
    tensors: dict[str, _native.Tensor] = {}
    for name, value in values.items():
        if not isinstance(name, str) or name.endswith("/"):
            raise TypeError(f"a task's names are text that does not end in /, unlike {name!r}")
        if type(value) in _SCALARS or not holds_tensor(value):
            fields[name] = value
            continue
        fields.pop(name, None)
        try:
            if is_tensor(value) and not is_torch(value):
                tensors[name] = to_native(value)
            else:
                flatten(name, value, tensors)
        except (TypeError, ValueError) as refusal:
            raise TypeError(f'a task cannot carry "{name}": {refusal}') from None
    return _native.Task(parent, fields, tensors)
