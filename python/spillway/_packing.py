"""A task's values, to and from the runtime's fields and tensors."""

import enum
import functools
from collections.abc import Mapping
from typing import Any

from spillway import _native
from spillway._task import ROW, Unopened
from spillway._tensors import as_array, as_torch, is_tensor, is_torch, to_native
from spillway._trees import flatten, rebuild
from spillway._typed_values import is_bulky, typed

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_RETURN_ADDRESS = "(asked)"


class _Form(enum.IntEnum):
    FIELD = 0
    # A field has lists for its tuples, text for its dates and so on. An outline beside it tells
    # Python of those.
    FIELD_WITH_OUTLINE = 1
    TREE = 2


def unpack(task: _native.Task) -> dict[str, Any]:
    values = task.fields()
    values.pop(ROW, None)
    values.pop(_RETURN_ADDRESS, None)
    tensors = task.tensors()
    if not tensors:
        return values
    on_gpu = {name for name, each in tensors.items() if each.on_gpu}
    for name in [name[:-1] for name in tensors if name.endswith("/")]:
        if any(each.startswith(name + "/") for each in on_gpu):
            own = {each: tensors.pop(each) for each in list(tensors) if each.startswith(name + "/")}
            values[name] = Unopened(own, functools.partial(_rebuild_copy, name, own))
            continue
        value = rebuild(name, tensors)
        # A C++ stage may have changed the field since.
        if name not in values or _form_of(value) is _Form.TREE or task.has_field(name, value):
            values[name] = value
    for name, tensor in tensors.items():
        if name in on_gpu:
            opened = functools.partial(as_array, tensor)
            values[name] = Unopened({name: tensor}, opened, functools.partial(as_torch, tensor))
        else:
            values[name] = as_array(tensor)
    return values


def pack(values: Mapping[str, Any], parent: _native.Task | None) -> _native.Task:
    fields = {}
    tensors: dict[str, _native.Tensor] = {}
    for name, value in values.items():
        if not isinstance(name, str) or name.endswith("/"):
            raise TypeError(f"a task's names are text that does not end in /, unlike {name!r}")
        if type(value) in _SCALARS:
            fields[name] = value
        elif isinstance(value, Unopened):
            tensors |= value.tensors
        elif is_tensor(value) and not is_torch(value) and typed(value) is None:
            tensors[name] = _naming(name, to_native, value)
        else:
            form = _naming(name, _form_of, value)
            if form is not _Form.TREE:
                fields[name] = value
            if form is not _Form.FIELD:
                _naming(name, flatten, name, value, tensors)
    return _native.Task(parent, fields, tensors)


def _rebuild_copy(name: str, tensors: dict[str, _native.Tensor]) -> Any:
    return rebuild(name, dict(tensors))


def _naming(name: str, convert: Any, *arguments: object) -> Any:
    try:
        return convert(*arguments)
    except (TypeError, ValueError, RecursionError) as refusal:
        raise TypeError(f'a task cannot carry "{name}": {refusal}') from None


def _form_of(value: object) -> _Form:
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            return _Form.TREE
        form, parts = _Form.FIELD, list(value.values())
    elif isinstance(value, list | tuple):
        form, parts = (
            _Form.FIELD if isinstance(value, list) else _Form.FIELD_WITH_OUTLINE,
            list(value),
        )
    elif is_bulky(value):
        return _Form.TREE
    elif (own := typed(value)) is not None:
        return max(_Form.FIELD_WITH_OUTLINE, _form_of(own.plain))
    else:
        return _Form.TREE if is_tensor(value) else _Form.FIELD
    return form if set(map(type, parts)) <= _SCALARS else max(form, *map(_form_of, parts))
