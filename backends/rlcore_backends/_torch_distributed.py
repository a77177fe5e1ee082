"""Calling a user's modules when several processes train together."""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from ._base import Array, Callback


def _fsdp_groups(module: Any) -> list[Any]:
    """Return the process groups that each call of an FSDP unit waits for, or none."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if isinstance(module, FullyShardedDataParallel):
        return [module.process_group]
    parameters = module.parameters() if isinstance(module, FSDPModule) else ()
    meshes = [x.device_mesh for x in parameters if hasattr(x, "device_mesh")]
    return meshes[0].get_all_groups() if meshes else []


class _DistributedCallback(Callback):
    """A function whose modules never wait for a call that another process does not make.

    DDP modules broadcast their buffers in the first call only. FSDP units gather their weights in
    every call, so the processes first agree that there is one, and otherwise all raise.
    """

    def __init__(self, function: Callable[..., Array]) -> None:
        super().__init__(function)
        self._device: Any = None  # known from the first call
        self._replicated: list[Any] = []
        self._sharding_groups: list[Any] = []

    def __call__(self, *arguments: Array) -> Array:
        return torch.compiler.disable(self._call)(*arguments)

    def _call(self, *arguments: Array) -> Array:
        if self._device is None:
            self._device = arguments[0].device
            return self._first_call(*arguments)
        self._agree(calls_again=True)
        before = [module.require_forward_param_sync for module in self._replicated]
        for module in self._replicated:
            module.require_forward_param_sync = False
        try:
            return self.function(*arguments)
        finally:
            for module, setting in zip(self._replicated, before, strict=True):
                module.require_forward_param_sync = setting

    def close(self) -> None:
        self._agree(calls_again=False)
        self._sharding_groups = []

    def _agree(self, calls_again: bool) -> None:
        if not self._sharding_groups:
            return
        votes = torch.tensor(int(calls_again), device=self._device)
        for group in self._sharding_groups:
            torch.distributed.all_reduce(votes, group=group)
        if 0 < votes.item() < math.prod(group.size() for group in self._sharding_groups):
            raise ValueError(
                "an FSDP unit waits for the other processes in each call, but this one is called "
                "once for each tile, and their numbers of tiles differ; shard it as part of the "
                "module that computes the loss, not as a unit of its own"
            )

    def _notice(self, module: Any) -> None:
        if isinstance(module, torch.nn.SyncBatchNorm) and module.training:
            raise ValueError(
                "a SyncBatchNorm waits for the other processes in each call, but this one would be "
                "called once for each tile; use a normalisation that treats each input by itself, "
                "such as LayerNorm"
            )
        if isinstance(module, DistributedDataParallel):
            self._replicated.append(module)
        self._sharding_groups = self._sharding_groups or _fsdp_groups(module)

    def _first_call(self, *arguments: Array) -> Array:
        if isinstance(self.function, torch.nn.Module):
            for module in self.function.modules():
                self._notice(module)
            return self.function(*arguments)

        # Only a hook can tell which modules a closure calls.
        thread = threading.get_ident()

        def hook(module: Any, _: Any) -> None:
            if threading.get_ident() == thread:
                self._notice(module)

        self._notice(getattr(self.function, "__self__", None))  # `module.forward` fires no hook
        # Eagerly, since a compiled module would trace the hook.
        with torch.compiler.set_stance("force_eager"), register_module_forward_pre_hook(hook):
            return self.function(*arguments)


def callback(function: Callable[..., Array]) -> Callback:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return Callback(function)
    # `_DistributedCallback` cannot be compiled. So under the compiler it serves only a DDP module,
    # which breaks the graph in any case.
    traced = torch.compiler.is_compiling() and not isinstance(function, DistributedDataParallel)
    if traced or distributed.get_world_size() == 1:
        return Callback(function)
    return _DistributedCallback(function)
