"""Products through cuBLASLt. A blob is JSON, in the library's own column-major terms."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from collage.errors import CollageError
from collage.runtime.cuda import api as cuda_api
from collage.runtime.cuda import plans as cuda_plans
from collage.runtime.cuda.device import CudaDevice
from collage.runtime.cuda.memory import ALIGNMENT, Memory, Owner
from collage.runtime.cuda.plans import Description
from collage.runtime.externals import Weights
from collage.runtime.packing import Weight

ALGORITHMS = 4
_WORKSPACE = 32 << 20  # NVIDIA's advice for Hopper. With none, the fast algorithms are hidden.
_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE = {"fp32": 68, "fp16": 74, "bf16": 75, "tf32": 77}
_EPILOGUES = {"relu": 2, "bias": 4, "gelu_tanh": 32}
_NO_PLAN = f"cuBLASLt {cuda_plans.NO_PLAN}"
_NO_EPILOGUE, _ALLOC_FAILED, _NOT_SUPPORTED = 1, 3, 15
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER, _BIAS_STRIDE = 3, 4, 7, 8, 10
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _REDUCE_IN_COMPUTE_TYPE = 1, 3, 2

_SET = (c_void_p, c_int, c_void_p, c_size_t)
_SIGNATURES: dict[str, Sequence[Any]] = {
    "cublasLtCreate": (c_void_p,),
    "cublasLtDestroy": (c_void_p,),
    "cublasLtMatmul": (*[c_void_p] * 14, c_size_t, c_void_p),
    "cublasLtMatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, c_void_p, c_void_p),
    "cublasLtMatmulDescCreate": (c_void_p, c_int, c_int),
    "cublasLtMatmulDescDestroy": (c_void_p,),
    "cublasLtMatmulDescSetAttribute": _SET,
    "cublasLtMatmulPreferenceCreate": (c_void_p,),
    "cublasLtMatmulPreferenceDestroy": (c_void_p,),
    "cublasLtMatmulPreferenceSetAttribute": _SET,
    "cublasLtMatrixLayoutCreate": (c_void_p, c_int, c_uint64, c_uint64, c_int64),
    "cublasLtMatrixLayoutDestroy": (c_void_p,),
    "cublasLtMatrixLayoutSetAttribute": _SET,
}


class _Heuristic(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


@functools.cache
def library() -> cuda_api.Library:
    dll = cuda_api.open_library("libcublasLt.so.13", "cuBLAS 13")

    def explain(function: str, status: int) -> Exception:
        if status == _ALLOC_FAILED:
            return cuda_api.out_of_memory()
        if status == _NOT_SUPPORTED and function == "cublasLtMatmulAlgoGetHeuristic":
            return CollageError(_NO_PLAN)
        cause = cuda_api.text(dll, "cublasLtGetStatusName", status)
        return CollageError(f"{function} failed: {cause}")

    return cuda_api.Library(dll, _SIGNATURES, explain)


def version() -> str:
    number = library().dll.cublasLtGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


class Product:
    """The descriptors of D = epilogue(alpha op(A) op(B) + beta C), which `own` must keep."""

    def __init__(self, description: Description, own: Callable[[int, Any], int]) -> None:
        api, self._own = library(), own
        compute = _COMPUTE[description["precision"]]
        self.operation = self._create("MatmulDesc", compute, _TYPES["float32"])
        epilogue = sum(_EPILOGUES[name] for name in description["epilogue"]) or _NO_EPILOGUE
        put = functools.partial(_set, api.cublasLtMatmulDescSetAttribute, self.operation)
        put(_TRANSA, c_int32(description["a"]["transposed"]))
        put(_TRANSB, c_int32(description["b"]["transposed"]))
        put(_EPILOGUE, c_uint32(epilogue))
        if "bias" in description["epilogue"]:
            self.set_bias(ALIGNMENT)  # the heuristic reads only its alignment
        if stride := description.get("bias_stride"):
            put(_BIAS_STRIDE, c_int64(stride))
        self.layouts = [self._layout(description, role) for role in "abcd"]

    def set_bias(self, address: int) -> None:
        setter = library().cublasLtMatmulDescSetAttribute
        _set(setter, self.operation, _BIAS_POINTER, c_void_p(address))

    def algorithms(self, handle: int) -> list[_Heuristic]:
        """Likeliest to be fastest first."""
        api, preference = library(), self._create("MatmulPreference")
        put = functools.partial(_set, api.cublasLtMatmulPreferenceSetAttribute, preference)
        put(_MAX_WORKSPACE, c_uint64(_WORKSPACE))
        put(_REDUCTION_SCHEMES, c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        results, count = (_Heuristic * ALGORITHMS)(), c_int()
        api.cublasLtMatmulAlgoGetHeuristic(
            handle, self.operation, *self.layouts, preference,
            ALGORITHMS, results, ctypes.byref(count),
        )  # fmt: skip
        if found := [result for result in results[: count.value] if not result.state]:
            return found
        raise CollageError(_NO_PLAN)

    def _layout(self, description: Description, role: str) -> int:
        matrix, dtype = description[role], description["dtype"]
        dtype = description["result"] if role in "cd" and "result" in description else dtype
        sizes = (matrix[key] for key in ("rows", "columns", "leading"))
        layout = self._create("MatrixLayout", _TYPES[dtype], *sizes)
        put = functools.partial(_set, library().cublasLtMatrixLayoutSetAttribute, layout)
        if description["batch"] > 1:
            put(_BATCH_COUNT, c_int32(description["batch"]))
            put(_BATCH_STRIDE, c_int64(matrix["batch_stride"]))
        return layout

    def _create(self, kind: str, *arguments: int) -> int:
        made = library().create(f"cublasLt{kind}Create", *arguments)
        return self._own(made, getattr(library(), f"cublasLt{kind}Destroy"))


def survey(description: Description) -> int | str:
    """A worker's job: how many algorithms are worth measuring, or why there is none."""
    api, memory = library(), Memory()
    handle = memory.own(api.create("cublasLtCreate"), api.cublasLtDestroy)
    try:
        return len(Product(description, memory.own).algorithms(handle))
    except CollageError as error:
        if str(error) != _NO_PLAN:
            raise
        return _NO_PLAN


def load(blob: bytes, weights: Weights, device: CudaDevice) -> Callable[..., None]:
    api = library()
    handle = device.handle("cublas", lambda: api.create("cublasLtCreate"), api.cublasLtDestroy)
    plan = functools.partial(_plan, handle, device.stream)
    description = cuda_plans.read(blob)
    stacks = description.pop("stacks", {})
    fixed = device.constants(
        repr(stacks), lambda: {role: _stack(recipes, weights) for role, recipes in stacks.items()}
    )
    return functools.partial(cuda_plans.planned(device, description, plan), fixed)


def _stack(recipes: Sequence[Any], weights: Weights) -> np.ndarray:
    """Weights one after another, with zeros where there is no recipe."""
    parts = [recipe and Weight.from_json(recipe).pack(next(weights)) for recipe in recipes]
    zeros = np.zeros_like(next(part for part in parts if part is not None))
    return np.stack([zeros if part is None else part for part in parts])


def _plan(
    handle: int, stream: int, description: Description, owner: Owner
) -> tuple[Callable[..., None], int]:
    api, product = library(), Product(description, owner.own)
    found = product.algorithms(handle)
    chosen = found[description["rank"] if description["rank"] < len(found) else 0]
    alpha, beta = (ctypes.pointer(c_float(description[key])) for key in ("alpha", "beta"))
    roles, (a, b, c, d) = [*description["arguments"], "d"], product.layouts

    def call(workspace: int, fixed: dict[str, int], *tensors: Any) -> None:
        at = fixed | {role: tensor.data_ptr() for role, tensor in zip(roles, tensors, strict=True)}
        if "bias" in at:
            product.set_bias(at["bias"])
        api.cublasLtMatmul(
            handle, product.operation, alpha, at["a"], a, at["b"], b,
            beta, at.get("c", at["d"]), c, at["d"], d,
            chosen.algorithm, workspace, chosen.workspace, stream,
        )  # fmt: skip

    return call, chosen.workspace


def _set(setter: Any, descriptor: int, attribute: int, value: Any) -> None:
    setter(descriptor, attribute, ctypes.byref(value), ctypes.sizeof(value))
