"""The `Backend` for Torch."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import array_api_compat.torch
import numpy as np
import torch

from .. import trees
from .._base import Callback
from .._cuda import EagerCudaBackend
from .._host_data import cast_quietly, read_host_data, refuse_lossy_conversion
from .._nodes import register_nodes_with, register_once
from .._primitive import FirstOrder, Primitive
from .._types import DTYPE_NAMES, Array, Arrays, DType, Options, Shape
from . import autograd, custom_op, distributed, kernel_gradients, private, recompute, via_numpy
from .launch import as_operator, can_launch_directly
from .lookup import register_adapter
from .tensors import as_cpu_tensor, as_numpy, is_plain, operations_are_intercepted

_NAME_OF_DTYPE = {getattr(torch, name): name for name in DTYPE_NAMES}
_CPU = torch.device("cpu")
# Torch can store these unsigned dtypes but not index them, so they are indexed as signed views.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
# Tensor subclasses that only some of Torch's operations accept, and what to pass in their place.
_RESTRICTED = {
    "DTensor": "x.to_local() to work on this process's part, or x.full_tensor() to gather it",
    private.NESTED_TENSOR_CLASS: "x.to_padded_tensor(0), with valid= or the lengths",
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
        return _NAME_OF_DTYPE.get(dtype) or str(dtype)

    def dtype(self, name: str) -> DType:
        return getattr(torch, name)

    def all_float32(self, values: Iterable[Any]) -> bool:
        for x in values:
            if not isinstance(x, torch.Tensor) or x.dtype is not torch.float32:
                return False
        return True

    def constant_integers(self, x: Array) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return x.tolist()
        from .dynamo import constant_integers

        return constant_integers(x)

    def tied_storage(self, x: Array) -> int | None:
        if operations_are_intercepted() or not is_plain(x):
            return None
        return x.data_ptr() or None  # empty tensors have the address 0, but are not tied

    def traces_numpy(self) -> bool:
        return torch.compiler.is_compiling()

    def owns(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def asarray(self, x: Any, dtype: DType = None) -> Array:
        if not isinstance(x, torch.Tensor):
            if torch.compiler.is_compiling():
                if type(x) is int or (type(x) is float and dtype is not None):
                    # `as_tensor` would compile again for each new value.
                    return self.full((), x, dtype or self.index)
                if isinstance(x, list | tuple | np.ma.MaskedArray):
                    refuse_lossy_conversion(x)
                return torch.as_tensor(x, dtype=dtype, device=self.device)
            x = read_host_data(x)
            if dtype is not None and x.dtype == float:  # cast here, as some devices have no float64
                x = cast_quietly(x, "float32" if dtype is torch.bfloat16 else _NAME_OF_DTYPE[dtype])
            # A CPU tensor shares the NumPy array's memory. Autograd may save it for the backward
            # pass, and would not notice if the user overwrote the array before then.
            may_be_saved = self.device == _CPU and torch.is_grad_enabled()
            x = self.from_host(x.copy() if may_be_saved else x)
        return x if dtype is None or x.dtype == dtype else x.to(dtype)

    def from_host(self, x: Array) -> Array:
        if self.device == _CPU:
            return as_cpu_tensor(x)
        return super().from_host(x) if self.platform == "cuda" else as_cpu_tensor(x).to(self.device)

    def upload(self, x: Array) -> Array:
        # Unless `x` is pinned, CUDA has read it by the time this returns.
        x = as_cpu_tensor(x)
        return x.to(self.device, non_blocking=not x.is_pinned())

    def adopt(self, x: Array) -> Array:
        return torch.from_numpy(x) if self.device == _CPU else self.from_host(x)

    def to_host(self, x: Array) -> Array:
        return as_numpy(x.float() if x.dtype is torch.bfloat16 else x)

    def move(self, x: Array) -> Array:
        return x.to(self.device)

    def known(self, x: Array) -> Array | None:
        at_hand = not operations_are_intercepted() and x.is_cpu and is_plain(x)
        return self.to_host(x) if at_hand else None

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        if isinstance(value, float) and torch.compiler.is_compiling():
            # `full` would compile again for each value of an annealed hyperparameter.
            return torch.ones(shape, dtype=dtype, device=self.device) * value
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def reshape(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def take(self, x: Array, rows: Array) -> Array:
        if x.dtype in _SIGNED:
            return self.take(x.view(_SIGNED[x.dtype]), rows).view(x.dtype)
        if rows.ndim == 1:
            return x.index_select(0, rows)
        return x.index_select(0, rows.reshape(-1)).reshape((*rows.shape, *x.shape[1:]))

    def take_along(self, x: Array, index: Array, axis: int) -> Array:
        # `take_along_dim` would make the compiler start again for each batch size.
        sizes = [
            other if own == 1 else own for own, other in zip(x.shape, index.shape, strict=True)
        ]
        sizes[axis] = -1
        return x.expand(sizes).gather(axis, index.expand(sizes))

    def take_last(self, x: Array, index: Array) -> Array:
        if x.shape[:-1] != index.shape:
            return super().take_last(x, index)
        return x.gather(-1, index.unsqueeze(-1)).squeeze(-1)  # the fewest nodes for autograd

    def count_below(self, increasing: Array, x: Array) -> Array:
        # `searchsorted` warns of gaps in memory, which under vmap only a copy is sure to close.
        copies = [y.clone(memory_format=torch.contiguous_format) for y in (increasing, x)]
        return torch.searchsorted(*copies)

    def sum_into_bins(self, x: Array, bins: Array, size: int) -> Array:
        return x.new_zeros((*x.shape[:-1], size)).scatter_add(-1, bins, x)

    def put(self, x: Array, rows: Array, values: Array) -> Array:
        if x.dtype in _SIGNED:
            signed = _SIGNED[x.dtype]
            return self.put(x.view(signed), rows, values.view(signed)).view(x.dtype)
        # Under vmap, `x` may lack the batch axis that `values` has, so it cannot be overwritten.
        if private.in_func_transform():
            return x.index_put((rows,), values)
        if not torch.compiler.is_compiling() and x.is_inference():
            with torch.inference_mode():  # a tensor made in this mode can be written only in it
                return x.index_put_((rows,), values)
        return x.index_put_((rows,), values)

    def add_rows(self, x: Array, rows: Array, values: Array) -> Array:
        in_place = not private.in_func_transform()  # see `put`
        return (x.index_add_ if in_place else x.index_add)(0, rows, values)

    def true_places(self, flags: Array) -> Array | None:
        has_values = not operations_are_intercepted() and is_plain(flags) and not flags.is_meta
        return flags.nonzero()[:, 0] if has_values and not self.is_capturing() else None

    def strides(self, x: Array) -> Shape | None:
        is_recorded = operations_are_intercepted() or (x.requires_grad and torch.is_grad_enabled())
        return x.stride() if not is_recorded and is_plain(x) else None

    def restrided(self, x: Array, shape: Shape, strides: Shape) -> Array:
        return x.as_strided(shape, strides)

    def unstack(self, x: Array) -> Arrays:
        return x.unbind()  # array-api-compat's fails under vmap

    def sum_last(self, x: Array, keepdims: bool = False) -> Array:
        return x.sum(-1, keepdim=keepdims)

    def cumsum(self, x: Array, axis: int) -> Array:
        return torch.cumsum(x, axis, dtype=x.dtype)  # array-api-compat's makes the compiler warn

    def while_loop(
        self,
        condition: Callable[[Any], Array],
        step: Callable[[Any], Any],
        carry: Any,
        reads: Arrays = (),
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return super().while_loop(condition, step, carry)
        from .dynamo import while_loop

        return while_loop(condition, step, carry)

    def recomputed(self, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
        return recompute.recomputed(function, self.device.type)

    def callback(self, function: Callable[..., Array]) -> Callback:
        return distributed.callback(function)

    def matmul(self, a: Array, b: Array) -> Array:
        if self.platform in ("cpu", "cuda"):
            # Neither autocast nor TF32 lowers the precision of float64. Turning them off would not
            # do: TF32's switch is shared by all threads, and a backward pass may run under the
            # caller's autocast.
            return (a.double() @ b.double()).to(a.dtype)
        with recompute.autocast_with(self.device.type, enabled=False):
            return a @ b

    def layer_matmul(self, a: Array, b: Array) -> Array:
        with recompute.autocast_with(self.device.type, enabled=False):
            if self.platform in ("cuda", "meta") and a.dtype == b.dtype and a.itemsize == 2:
                return torch.mm(a, b, out_dtype=torch.float32)  # Torch lacks this elsewhere
            return super().layer_matmul(a, b)

    def erf(self, x: Array) -> Array:
        return torch.erf(x)

    def stop_gradient(self, x: Array) -> Array:
        return x.detach() if x.requires_grad or operations_are_intercepted() else x

    def stop_gradients(self, *arrays: Array) -> Sequence[Array]:
        if operations_are_intercepted():
            return [x.detach() if x.is_floating_point() else x for x in arrays]
        return [x.detach() if x.requires_grad else x for x in arrays]

    def global_key(self) -> Array:
        return torch.randint(1 << 32, (2,), dtype=torch.uint32, device=self.device)

    def generator_key(self, generator: Any) -> Array | None:
        if not isinstance(generator, torch.Generator):
            return None
        words = torch.randint(1 << 32, (2,), generator=generator, device=generator.device)
        return self.to_host(words).astype("uint32")

    def is_tracing(self) -> bool:
        return torch.compiler.is_compiling() or private.in_jit_trace() or private.in_vmap()

    def is_capturing(self) -> bool:
        return self.platform == "cuda" and torch.cuda.is_current_stream_capturing()

    def run(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        for x in args:  # the quickest way out, which every loss of a training step takes
            if isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled():
                return function(self, *args, **static)
        if self.kernels and self.wraps_host_memory and not operations_are_intercepted():
            return via_numpy.run(self, function, args, static)
        return function(self, *args, **static)

    run_eagerly = run

    def update(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        if self.kernels and self.wraps_host_memory and not operations_are_intercepted():
            # `run` may write through NumPy, which autograd would not notice by itself.
            torch.autograd.graph.increment_version(trees.leaves(args[0]))
        return self.run(function, args, static)

    def launch(self, primitive: Primitive, inputs: Arrays, options: Options) -> Arrays:
        if not primitive.differentiable:
            inputs = tuple(self.stop_gradients(*inputs))
        if not self.kernels:
            return primitive.portable(self, *inputs, **options)
        if not can_launch_directly(self, inputs):
            # The tensors' memory is out of reach, so only a Torch operator can run the kernel.
            if self.platform in ("cpu", "cuda") and custom_op.suits(primitive, inputs):
                return as_operator(primitive, inputs, options)
            return primitive.portable(self, *inputs, **options)
        return kernel_gradients.launch(self, primitive, inputs, options)

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        # Torch reads sizes twice as fast one by one as in a tuple.
        return functools.partial(torch.empty, *shape or [()], dtype=dtype, device=self.device)

    def contiguous(self, arrays: Arrays) -> list[Array]:
        return [x.resolve_neg().contiguous() if x.is_neg() else x.contiguous() for x in arrays]

    def addresses(self, arrays: list[Array]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, arrays))

    def stream(self) -> tuple[int, int]:
        return self.device.index, private.current_stream(self.device.index)

    def first_order(self, rule: FirstOrder, inputs: Arrays, options: Options) -> Array:
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if not needs_grad and not private.in_func_or_forward_mode():
            return rule.value(self, *(x.detach() for x in inputs), **options)
        if torch.compiler.is_compiling():
            from .dynamo import first_order
        else:
            first_order = autograd.first_order
        return first_order(rule.name, self.kernels, *inputs, **options)


class RestrictedTorchBackend(TorchBackend):
    """The adapter for calls with one of the `_RESTRICTED` tensor subclasses, such as a DTensor.

    Such a call works if Torch supports all its operations. Otherwise Torch's error is replaced by
    one that says what to pass.
    """

    __slots__ = ()

    @staticmethod
    def _needs_plain_tensors(cause: str) -> TypeError:
        fixes = "; ".join(f"for a {name}, {fix}" for name, fix in _RESTRICTED.items())
        return TypeError(f"this call needs plain tensors. Pass, {fixes}. Torch said: {cause}")

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:
            raise self._needs_plain_tensors(str(error).partition("\n")[0]) from error

    def to_host(self, x: Array) -> Array:
        with self.scope():
            return super().to_host(x)

    def run(self, function: Callable[..., Any], args: Sequence[Any], static: Options) -> Any:
        with self.scope():
            return super().run(function, args, static)


ADAPTER = TorchBackend(array_api_compat.torch)
_RESTRICTED_ADAPTER = RestrictedTorchBackend(array_api_compat.torch)

register_adapter(ADAPTER)
private.run_while_compiling(register_once)  # the compiler cannot trace a registration
register_nodes_with(
    lambda cls: private.register_tree_node(
        cls, cls._flatten, lambda children, static: cls._unflatten(static, children)
    )
)
