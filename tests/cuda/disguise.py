"""Having the adapters treat host memory as a GPU's."""

import numpy as np

from rlcore_backends import _jax, _torch
from rlcore_backends._cuda import EagerCudaBackend
from rlcore_backends._numpy import NumPyBackend

DEVICE, STREAM = 1, 0xABC0


class HostAsGpu(EagerCudaBackend, NumPyBackend):
    """NumPy arrays, launched as CuPy's are."""

    __slots__ = ()
    platform = "cuda"

    def launch(self, primitive, inputs, options):
        return self.launch_on_gpu(primitive, primitive.kernel(self), inputs, options)

    from_host = NumPyBackend.from_host

    def dtype_name(self, dtype):
        return np.dtype(dtype).name

    def allocator(self, shape, dtype):
        return lambda: np.full(shape, 123, dtype)

    def contiguous(self, arrays):
        return [np.asarray(x, order="C") for x in arrays]

    def addresses(self, arrays):
        return [x.ctypes.data for x in arrays]

    def stream(self):
        return DEVICE, STREAM


def disguise_frameworks(monkeypatch, gpu=DEVICE):
    """Only where an address and a stream come from differs from a real GPU."""
    for backend in (_torch.TorchBackend, _jax.JaxBackend):
        monkeypatch.setattr(backend, "platform", "cuda")
        monkeypatch.setattr(backend, "wraps_host_memory", False)
        monkeypatch.setattr(backend, "known", lambda self, x: None)
    monkeypatch.setattr(_torch.TorchBackend, "stream", lambda self: (gpu, STREAM))
    monkeypatch.setattr(_torch.TorchBackend, "is_capturing", lambda self: False)
    monkeypatch.setattr(_jax.JaxBackend, "gpu_numbers", lambda self: [0, 1])
    monkeypatch.setattr(_jax.launch, "_platforms", lambda: {"cpu": "cuda"})
    monkeypatch.setattr(_jax.launch, "MAX_FUSED_ELEMENTS", {"cuda": 0})
    monkeypatch.setattr(_jax.cuda, "_address", lambda buffer: np.asarray(buffer).ctypes.data)
    monkeypatch.setattr(_jax.cuda, "_stream", lambda context, buffer: (gpu, STREAM))
