"""cuBLAS's matrix product, as the engine's baseline. It adds no bias and has no ReLU."""

import ctypes
from ctypes import byref, c_float, c_longlong, c_size_t, c_void_p
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from cotenant.engine.ladder import Product
from cotenant.gpu.device import Gpu, Stream
from cotenant.gpu.driver import CudaError

_TYPES = {4: 0, 2: 2}  # CUDA_R_32F and CUDA_R_16F, by size
_COMPUTE_32F, _DEFAULT_ALGORITHM = 68, -1  # so no TF32
_WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper


class Cublas:
    """A handle for the whole-GPU stream of ``gpu``."""

    def __init__(self, gpu: Gpu) -> None:
        self._library, self._handle = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path), c_void_p()
        if status := self._library.cublasCreate_v2(byref(self._handle)):
            raise CudaError(f"cublasCreate failed with status {status}")
        self._call("cublasSetStream_v2", c_void_p(int(gpu.stream.handle)))
        self._call("cublasSetWorkspace_v2", c_void_p(gpu.allocate(_WORKSPACE_BYTES)), c_size_t(_WORKSPACE_BYTES))
        gpu.own(self._handle, self._library.cublasDestroy_v2)
        self._call("cublasGetVersion_v2", byref(version := ctypes.c_int()))
        self.version = version.value

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(self._handle, *arguments):
            raise CudaError(f"{name} failed with status {status}")

    def launch(self, stream: Stream, product: Product, size_bytes: int, is_transposed: bool) -> None:
        """The weights are taken as ``[inputs, outputs]``, or as its transpose, which PyTorch stores."""
        rows, inputs, outputs = product.rows, product.layer.inputs, product.layer.outputs
        is_batched = product.count > 1

        def matrix(address: int, pitch: int, size: int) -> list[Any]:
            return [c_void_p(address), _TYPES[size_bytes], pitch, *[c_longlong(size)] * is_batched]

        self._call(
            "cublasGemmStridedBatchedEx" if is_batched else "cublasGemmEx",
            *(int(is_transposed), 0, outputs, rows, inputs, byref(c_float(1))),
            *matrix(product.layer.weights, inputs if is_transposed else outputs, inputs * outputs),
            *matrix(product.x, inputs, rows * inputs),
            byref(c_float(0)),
            *matrix(product.y, outputs, rows * outputs),
            *[product.count] * is_batched,
            *(_COMPUTE_32F, _DEFAULT_ALGORITHM),
        )
