"""A stage's saved state, and the attributes that its traits name in `saves`."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from spillway import _native
from spillway._tensors import is_torch
from spillway._trees import flatten, rebuild

_SHARD = "spillway.shard"


def pack(state: object) -> _native.Task:
    tensors: dict[str, _native.Tensor] = {}
    flatten("state", state, tensors)
    return _native.Task(None, {}, tensors)


def unpack(saved: _native.Task) -> Any:
    return rebuild("state", saved.tensors(), own_copy=True)


def state_of(stage: object, names: Sequence[str]) -> dict[str, Any]:
    state = {name: _state_of(getattr(stage, name)) for name in names}
    return _map(_as_shard, state) if _sharded_type() else state


def load_into(stage: object, names: Sequence[str], state: dict[str, Any]) -> None:
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"its checkpoint has {list(state)}, and lacks {missing}")
    present: dict[str, Any] = {name: getattr(stage, name, None) for name in names}
    if sharded := _sharded_type():
        own = _leaves([_state_of(each) for each in present.values()])
        if meshes := [leaf.device_mesh for leaf in own if isinstance(leaf, sharded)]:
            state = _map(lambda part: _from_shard(part, meshes[0]), state)
    for name, own_value in present.items():
        saved = state[name]
        if hasattr(own_value, "load_state_dict"):
            own_value.load_state_dict(saved)
        elif is_torch(own_value) and own_value.shape == getattr(saved, "shape", None):
            own_value.detach().copy_(saved)  # An optimizer may hold it.
        elif isinstance(own_value, dict | deque) and isinstance(saved, dict | deque):
            _refill(own_value, saved)
        else:
            setattr(stage, name, saved)


def _state_of(value: Any) -> Any:
    return value.state_dict() if hasattr(value, "state_dict") else value


def _refill(own: Any, saved: Any) -> None:
    """So that a Counter, a defaultdict or a deque with a limit stays one."""
    own.clear()
    if isinstance(own, deque):
        own.extend(saved)
    else:
        for key, value in saved.items():
            own[key] = value


def _sharded_type() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict) and _SHARD not in value:
        return {key: _map(change, each) for key, each in value.items()}
    return [_map(change, each) for each in value] if isinstance(value, list) else change(value)


def _as_shard(value: Any) -> Any:
    """Under FSDP, each replica saves its own part."""
    if not isinstance(value, _sharded_type()):
        return value
    if any(each.is_partial() for each in value.placements):
        raise TypeError("a DTensor whose sum is pending cannot be saved")
    axes = [each.dim if each.is_shard() else None for each in value.placements]
    return {_SHARD: [value.to_local(), axes, tuple(value.shape), value.stride()]}


def _from_shard(value: Any, mesh: Any) -> Any:
    if not isinstance(value, dict):
        return value
    import torch
    from torch.distributed.tensor import DTensor, Replicate, Shard

    local, axes, shape, stride = value[_SHARD]
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)
