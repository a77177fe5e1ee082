"""Calling a user's modules when several processes train together.

A tiled loss calls the user's function once for each tile, and processes with longer sequences have
more tiles. A module that communicates in every call would then wait forever for a call that another
process never makes.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from .._base import Callback
from .._types import Array
from .private import without_buffer_broadcast


def _process_groups_of_fsdp(module: Any) -> list[Any]:
    """Return the process groups that each call of an FSDP unit waits for, or none."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if isinstance(module, FullyShardedDataParallel):
        return [module.process_group]
    parameters = module.parameters() if isinstance(module, FSDPModule) else ()
    meshes = [x.device_mesh for x in parameters if hasattr(x, "device_mesh")]
    return meshes[0].get_all_groups() if meshes else []


class _DistributedCallback(Callback):
    """A user's function, guarded so that no module in it can hang.

    DDP modules broadcast their buffers in the first call only. FSDP units must gather their weights
    in every call. So before each call the processes check that all of them are making it, and if
    not, they all raise. SyncBatchNorm is refused.
    """

    def __init__(self, function: Callable[..., Array]) -> None:
        super().__init__(function)
        self._device: Any = None  # known from the first call
        self._ddp_modules: list[Any] = []
        self._fsdp_groups: list[Any] = []

    def __call__(self, *arguments: Array) -> Array:
        return torch.compiler.disable(self._call)(*arguments)

    def _call(self, *arguments: Array) -> Array:
        if self._device is None:
            self._device = arguments[0].device
            return self._first_call(*arguments)
        self._check_agreement(calls_again=True)
        with without_buffer_broadcast(self._ddp_modules):
            return self.function(*arguments)

    def close(self) -> None:
        self._check_agreement(calls_again=False)
        self._fsdp_groups = []

    def _check_agreement(self, calls_again: bool) -> None:
        """Raise in every process, unless all of them call again or all of them have finished."""
        if not self._fsdp_groups:
            return
        votes = torch.tensor(int(calls_again), device=self._device)
        for group in self._fsdp_groups:
            torch.distributed.all_reduce(votes, group=group)
        if 0 < votes.item() < math.prod(group.size() for group in self._fsdp_groups):
            raise ValueError(
                "an FSDP unit waits for the other processes in each call, but this one is called "
                "once for each tile, and their numbers of tiles differ; shard it as part of the "
                "module that computes the loss, not as a unit of its own"
            )

    def _inspect(self, module: Any) -> None:
        """Record how a module of the function communicates, if it does."""
        if isinstance(module, torch.nn.SyncBatchNorm) and module.training:
            raise ValueError(
                "a SyncBatchNorm waits for the other processes in each call, but this one would be "
                "called once for each tile; use a normalisation that treats each input by itself, "
                "such as LayerNorm"
            )
        if isinstance(module, DistributedDataParallel):
            self._ddp_modules.append(module)
        self._fsdp_groups = self._fsdp_groups or _process_groups_of_fsdp(module)

    def _first_call(self, *arguments: Array) -> Array:
        """Call the function, and find out which modules it uses."""
        if isinstance(self.function, torch.nn.Module):
            for module in self.function.modules():
                self._inspect(module)
            return self.function(*arguments)

        # Only a hook can tell which modules a closure calls.
        thread = threading.get_ident()

        def hook(module: Any, _: Any) -> None:
            if threading.get_ident() == thread:
                self._inspect(module)

        self._inspect(getattr(self.function, "__self__", None))  # `module.forward` fires no hook
        # Eagerly, since a compiled module would trace the hook.
        with torch.compiler.set_stance("force_eager"), register_module_forward_pre_hook(hook):
            return self.function(*arguments)


def callback(function: Callable[..., Array]) -> Callback:
    """Wrap a user's function, with the guards only if several processes are training."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return Callback(function)
    # `_DistributedCallback` cannot be compiled. So under the compiler it serves only a DDP module,
    # which breaks the graph in any case.
    traced = torch.compiler.is_compiling() and not isinstance(function, DistributedDataParallel)
    if traced or distributed.get_world_size() == 1:
        return Callback(function)
    return _DistributedCallback(function)
