"""Torch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
import torch.utils._pytree

from . import (
    _torch_autograd,
    _torch_distributed,
    _torch_host,
    _torch_launch,
    _torch_recompute,
    trees,
)
from ._base import (
    DTYPE_NAMES,
    Array,
    Arrays,
    Callback,
    DType,
    Options,
    Shape,
    narrowed,
    read_numbers,
    refuse_lossy_conversion,
)
from ._cuda import EagerCudaBackend
from ._nodes import add_registry
from ._primitive import FirstOrder, Primitive
from ._torch_launch import as_numpy, is_plain, transformed

_NAMES = {getattr(torch, name): name for name in DTYPE_NAMES}
_CPU = torch.device("cpu")
# Torch can store these, but not index them.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
# Subclasses that only some of Torch's operations accept, and the plain tensor to pass for each.
_RESTRICTED = {
    "DTensor": "x.to_local() to work on this process's part, or x.full_tensor() to gather it",
    "NestedTensor": "x.to_padded_tensor(0), with valid= or the lengths",
    "MaskedTensor": "x.get_data(), with mask= or valid=",
}


class TorchBackend(EagerCudaBackend):
    __slots__ = ()

    name = "torch"
    index = torch.int64

    def for_array(self, x: Array) -> "TorchBackend":
        return _RESTRICTED_ADAPTER if type(x).__name__ in _RESTRICTED else self

    def find_device(self, device: Any) -> Any:
        try:
            return torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise ValueError(f"device {device!r} is not one that torch can use: {error}") from error

    def devices(self) -> list[Any]:
        kind, count = torch.accelerator.current_accelerator(), torch.accelerator.device_count()
        return [_CPU] + [torch.device(kind.type, i) for i in range(count)]

    @property
    def platform(self) -> str:
        return "cpu" if self.device == _CPU else self.device.type

    @property
    def wraps_host_memory(self) -> bool:
        return self.device == _CPU

    def dtype_name(self, dtype: DType) -> str:
        return _NAMES.get(dtype) or str(dtype)

    def dtype(self, name: str) -> DType:
        return getattr(torch, name)

    def constant_integers(self, x: Array) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return x.tolist()
        from ._torch_graph import constant_integers

        return constant_integers(x)

    def tied_storage(self, x: Array) -> int | None:
        return (x.data_ptr() or None) if not transformed() and is_plain(x) else None

    def traces_numpy(self) -> bool:
        return torch.compiler.is_compiling()

    def owns(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        if not isinstance(x, torch.Tensor):
            if torch.compiler.is_compiling():
                if type(x) is int or (type(x) is float and dtype is not None):
                    return self.full((), x, dtype or self.index)  # `as_tensor` would fix its value
                if isinstance(x, list | tuple | np.ma.MaskedArray):
                    refuse_lossy_conversion(x)
                return torch.as_tensor(x, dtype=dtype, device=self.device)
            x = read_numbers(x)
            if dtype is not None and x.dtype == float:  # cast here, as some devices have no float64
                x = narrowed(x, "float32" if dtype is torch.bfloat16 else _NAMES[dtype])
            # Autograd may save a guest, and would not notice if its owner then overwrote it.
            shared = self.device == _CPU and torch.is_grad_enabled()
            x = self.from_host(x.copy() if shared else x)
        return x if dtype is None or x.dtype == dtype else x.to(dtype)

    def from_host(self, x: Array) -> Array:
        shareable = x.flags.carray and (1 not in x.shape or min(x.strides) >= 0)
        x = torch.from_numpy(x if shareable else x.copy())
        if self.device == _CPU:
            return x
        # CUDA has read pageable memory by the time it returns, so the stream need not be awaited.
        return x.to(self.device, non_blocking=self.device.type == "cuda" and not x.is_pinned())

    def adopt(self, x: Array) -> Array:
        return torch.from_numpy(x) if self.device == _CPU else self.from_host(x)

    def to_host(self, x: Array) -> Array:
        return as_numpy(x.float() if x.dtype is torch.bfloat16 else x)

    def move(self, x: Array) -> Array:
        return x.to(self.device)

    def known(self, x: Array) -> Array | None:
        return self.to_host(x) if not transformed() and x.is_cpu and is_plain(x) else None

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        if isinstance(value, float) and torch.compiler.is_compiling():
            # `full` would compile again for each value of an annealed hyperparameter.
            return torch.ones(shape, dtype=dtype, device=self.device) * value
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def take(self, x: Array, rows: Array) -> Array:
        if x.dtype in _SIGNED:
            return self.take(x.view(_SIGNED[x.dtype]), rows).view(x.dtype)
        return x.index_select(0, rows.reshape(-1)).reshape((*rows.shape, *x.shape[1:]))

    def take_along(self, x: Array, index: Array, axis: int) -> Array:
        # `take_along_dim` would make the compiler start again for each batch size.
        sizes = [
            other if own == 1 else own for own, other in zip(x.shape, index.shape, strict=True)
        ]
        sizes[axis] = -1
        return x.expand(sizes).gather(axis, index.expand(sizes))

    def put(self, x: Array, rows: Array, values: Array) -> Array:
        if x.dtype in _SIGNED:
            signed = _SIGNED[x.dtype]
            return self.put(x.view(signed), rows, values.view(signed)).view(x.dtype)
        # Under vmap, `x` may lack the batch axis that `values` has.
        if torch._C._are_functorch_transforms_active():
            return x.index_put((rows,), values)
        if not torch.compiler.is_compiling() and x.is_inference():
            with torch.inference_mode():  # storage that was made in this mode is written only in it
                return x.index_put_((rows,), values)
        return x.index_put_((rows,), values)

    def unstack(self, x: Array) -> Arrays:
        return x.unbind()  # array-api-compat's fails under vmap

    def sum_last(self, x: Array, keepdims: bool = False) -> Array:
        return x.sum(-1, keepdim=keepdims)

    def cumsum(self, x: Array, axis: int) -> Array:
        return torch.cumsum(x, axis, dtype=x.dtype)  # array-api-compat's makes the compiler warn

    def recomputed(self, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
        return _torch_recompute.recomputed(function, self.device.type)

    def callback(self, function: Callable[..., Array]) -> Callback:
        return _torch_distributed.callback(function)

    def matmul(self, a: Array, b: Array) -> Array:
        if self.platform in ("cpu", "cuda"):
            # Neither autocast nor TF32 lowers float64. Turning them off would not do: TF32's switch
            # is shared by all threads, and a backward pass may run under the caller's autocast.
            return (a.double() @ b.double()).to(a.dtype)
        with _torch_recompute.autocast_with(self.device.type, enabled=False):
            return a @ b

    def erf(self, x: Array) -> Array:
        return torch.erf(x)

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def global_key(self) -> Array:
        return torch.randint(1 << 32, (2,), dtype=torch.uint32, device=self.device)

    def generator_key(self, generator: Any) -> Array | None:
        if not isinstance(generator, torch.Generator):
            return None
        words = torch.randint(1 << 32, (2,), generator=generator, device=generator.device)
        return self.to_host(words).astype("uint32")

    def is_tracing(self) -> bool:
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            return True
        levels = torch._C._functorch.get_interpreter_stack()
        return bool(levels) and any(
            x.key() == torch._C._functorch.TransformType.Vmap for x in levels
        )

    def run(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        if self.kernels and self.wraps_host_memory and not transformed():
            return _torch_host.run(self, function, args, static, _torch_host.SMALL)
        return function(self, *args, **static)

    def update(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        if self.kernels and self.wraps_host_memory and not transformed():
            # Autograd does not see writes through NumPy.
            torch.autograd.graph.increment_version(trees.leaves(args[0]))
        return self.run(function, args, static)

    def launch(self, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
        if not primitive.differentiable:
            inputs = tuple(
                x.detach() if x.requires_grad or (x.is_floating_point() and transformed()) else x
                for x in inputs
            )
        if self.kernels and self.platform in ("cpu", "cuda"):
            if transformed() or not all(map(is_plain, inputs)):
                if _torch_launch.belongs_in_graph(primitive, inputs):
                    return _torch_launch.through_operator(primitive, inputs, options)
            elif primitive.kernel(self):
                wanted = [x.requires_grad and torch.is_grad_enabled() for x in inputs]
                if not any(wanted):
                    return _torch_launch.directly(self, primitive, inputs, options)
                if primitive.gradient and not any(wanted[1:]):
                    return (_torch_autograd.Shortcut.apply(self, primitive, options, *inputs),)
        return primitive.portable(self, *inputs, **options)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def contiguous(self, x: Array) -> Array:
        return x.resolve_neg().contiguous()

    def address(self, x: Array) -> int:
        return x.data_ptr()

    def stream(self) -> tuple[int, int]:
        return self.device.index, torch.cuda.current_stream(self.device).cuda_stream

    def first_order(self, rule: FirstOrder, inputs: Arrays, options: Options) -> Array:
        wanted = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if not wanted and not _torch_launch.beyond_autograd():
            return rule.value(self, *(x.detach() for x in inputs), **options)
        if torch.compiler.is_compiling():
            from ._torch_graph import first_order
        else:
            first_order = _torch_autograd.first_order
        return first_order(rule.name, self.kernels, *inputs, **options)


class RestrictedTorchBackend(TorchBackend):
    """For calls with one of the `_RESTRICTED` tensors, which get a result or a refusal."""

    __slots__ = ()

    @staticmethod
    def _refusal(cause: str) -> TypeError:
        fixes = "; ".join(f"for a {name}, {fix}" for name, fix in _RESTRICTED.items())
        return TypeError(f"this call needs plain tensors. Pass, {fixes}. Torch said: {cause}")

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:
            raise self._refusal(str(error).partition("\n")[0]) from error

    def to_host(self, x: Array) -> Array:
        with self.scope():
            return super().to_host(x)

    def run(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        with self.scope():
            return super().run(function, args, static)


ADAPTER = TorchBackend(array_api_compat.torch)
_RESTRICTED_ADAPTER = RestrictedTorchBackend(array_api_compat.torch)


add_registry(
    lambda cls: torch.utils._pytree.register_pytree_node(
        cls, cls._flatten, lambda children, static: cls._unflatten(static, children)
    )
)
