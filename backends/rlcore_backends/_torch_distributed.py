"""Calling a user's modules when several processes train together."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from ._base import Array


def _refuse_collectives(module: Any) -> None:
    """Raise if each call of `module` waits for the other processes."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if isinstance(module, FSDPModule | FullyShardedDataParallel):
        fix = "shard it as part of the module that computes the loss, not as a unit of its own"
    elif isinstance(module, torch.nn.SyncBatchNorm) and module.training:
        fix = "use a normalisation that treats each input by itself, such as LayerNorm"
    else:
        return
    raise ValueError(
        f"each call of a {type(module).__name__} waits for the other processes, but this one is "
        f"called once for each tile, and their numbers of tiles differ; {fix}"
    )


class _SynchronizedOnce:
    """A function whose DDP modules broadcast their buffers in its first call only."""

    def __init__(self, function: Callable[..., Array]) -> None:
        self._function = function
        self._replicated: list[Any] | None = None  # the DDP modules that the first call reached

    def __call__(self, *arguments: Array) -> Array:
        if self._replicated is None:
            return self._first_call(*arguments)
        before = [module.require_forward_param_sync for module in self._replicated]
        for module in self._replicated:
            module.require_forward_param_sync = False
        try:
            return self._function(*arguments)
        finally:
            for module, setting in zip(self._replicated, before, strict=True):
                module.require_forward_param_sync = setting

    def _first_call(self, *arguments: Array) -> Array:
        # The function may be a closure, so only a hook can tell which modules it calls.
        replicated, thread = [], threading.get_ident()

        def notice(module: Any, _: Any) -> None:
            if threading.get_ident() == thread:
                _refuse_collectives(module)
                if isinstance(module, DistributedDataParallel):
                    replicated.append(module)

        with register_module_forward_pre_hook(notice):
            result = self._function(*arguments)
        self._replicated = replicated
        return result


def repeatable(function: Callable[..., Array]) -> Callable[..., Array]:
    distributed = torch.distributed
    if torch.compiler.is_compiling() or not distributed.is_available():
        return function
    several = distributed.is_initialized() and distributed.get_world_size() > 1
    return _SynchronizedOnce(function) if several else function
