"""Keeps PyTorch within a stage's GPU memory, and lends that while the stage is idle."""

import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from spillway import _native
from spillway._worker_context import WorkerContext

# Their threads do not touch a model.
_QUIET_LIBRARIES = (
    "tqdm",
    "concurrent",
    "multiprocessing",
    "threading",
    "torch",
    "huggingface_hub",
)


class GpuMemory:
    """The runtime calls its methods by name, between the stage's calls."""

    def __init__(self, instances: int, may_move: bool) -> None:
        self._instances = instances
        self._may_move = may_move
        # The contexts of its instances, which keep copies of what they follow.
        self.contexts: weakref.WeakSet[WorkerContext] = weakref.WeakSet()
        self._room: tuple[int, bool] | None = None
        self._holders: list[weakref.ref[Any]] = []
        self._allocated_at_search = 0
        # Each storage that has been emptied, and its bytes.
        self._away: list[tuple[Any, Any]] = []

    def limit(self, room: int, is_counted: bool) -> None:
        """PyTorch frees its cache before it passes a limit of its own, which ours would not do."""
        torch = sys.modules.get("torch")
        if self._room == (room, is_counted) or not torch or not torch.cuda.is_available():
            return
        self._room = room, is_counted
        gpu = _native.own_gpu()
        most = torch.cuda.memory_reserved(gpu) + room if is_counted else room / self._instances
        whole = torch.cuda.get_device_properties(gpu).total_memory
        torch.cuda.set_per_process_memory_fraction(min(max(most / whole, 0.0), 1.0), gpu)

    def give_back(self, model: bool) -> int:
        for ctx in self.contexts:
            ctx.drop_gpu_copies(of_all=True)
            if ctx.lend_memory is not None:
                ctx.lend_memory()
        torch = sys.modules.get("torch")
        if not torch or not torch.cuda.is_initialized():
            return 0
        torch.cuda.empty_cache()
        if not model:
            return 0
        if not self._may_move or _has_own_threads() or not self.move_out("cuda"):
            gc.collect()  # A failed step's tensors may be in a cycle with its traceback.
            torch.cuda.empty_cache()
            return 0
        before = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        return max(int(before - torch.cuda.memory_reserved()), 1)

    def move_out(self, device_type: str) -> bool:
        """Storages are emptied in place, so tied weights, views and optimizers all stay whole."""
        torch = sys.modules["torch"]
        on_gpu = device_type == "cuda"
        # Going through every object can take longer than the copy.
        allocated = torch.cuda.memory_allocated() if on_gpu else 0
        if not self._holders or allocated > 1.05 * self._allocated_at_search:
            gc.unfreeze()  # The program may have made the model.
            kinds = (torch.nn.Module, torch.optim.Optimizer)
            self._holders = [
                weakref.ref(each) for each in gc.get_objects() if issubclass(type(each), kinds)
            ]
            self._allocated_at_search = allocated
        storages = {
            storage.data_ptr(): storage
            for tensor in _tensors_of(torch, (each() for each in self._holders))
            if tensor.device.type == device_type
            and (storage := tensor.untyped_storage()).nbytes() > 0
            and storage.resizable()
        }.values()
        if sum(each.nbytes() for each in storages) > _native.usable_host_bytes() // 2:
            return False
        if on_gpu:
            torch.cuda.synchronize()  # The stage may have streams of its own.
        copies = []
        try:
            for storage in storages:
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=on_gpu)
                copy.untyped_storage().copy_(storage, non_blocking=True)
                copies.append((storage, copy))
        except (RuntimeError, MemoryError):  # The host will pin no more.
            copies.clear()
        if on_gpu:
            torch.cuda.synchronize()
        for storage, _ in copies:
            storage.resize_(0)
        self._away += copies
        return bool(copies)

    def bring_back(self) -> None:
        """If the GPU has no room, it goes on from there before the next call."""
        for storage, copy in self._away:
            storage.resize_(copy.numel())
            storage.copy_(copy.untyped_storage(), non_blocking=True)
        if self._away and self._away[0][0].device.type == "cuda":
            sys.modules["torch"].cuda.synchronize()
        self._away.clear()


def _tensors_of(torch: Any, holders: Iterator[Any]) -> Iterator[Any]:
    """Those that `module.cpu()` would move, and optimizers' state. A library that has taken the
    address of any other tensor may count on it."""
    plain = (torch.Tensor, torch.nn.Parameter)
    for each in holders:
        found: list[Any] = []
        if issubclass(type(each), torch.nn.Module) and "_parameters" in vars(each):
            found = [*each._parameters.values(), *each._buffers.values()]
            found += [value.grad for value in each._parameters.values() if value is not None]
        elif issubclass(type(each), torch.optim.Optimizer) and "state" in vars(each):
            found = [value for state in each.state.values() for value in state.values()]
        yield from (value for value in found if type(value) in plain and not value.is_sparse)


def _has_own_threads() -> bool:
    def library_of(thread: threading.Thread) -> str:
        code = getattr(thread, "_target", None) or type(thread)
        return str(getattr(code, "__module__", "")).partition(".")[0]

    return any(library_of(each) not in _QUIET_LIBRARIES for each in threading.enumerate())
