"""The CUDA target."""

import io
import math
import platform
import struct
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import te, tirx

from collage.errors import CollageError, OptionError, UnavailableError
from collage.graph import sizes
from collage.graph.graph import in_tir
from collage.runtime import host
from collage.runtime.cuda import api as cuda_api
from collage.runtime.cuda.device import HOST_CODE
from collage.settings.options import Options
from collage.targets import toolchain
from collage.targets.base import Target
from collage.targets.cuda import checks as cuda_checks
from collage.targets.cuda import dispatch as cuda_dispatch
from collage.targets.cuda import nvcc as cuda_nvcc
from collage.targets.cuda import schedule as cuda_schedule

_ASSUMED = cuda_api.Gpu("no GPU", (9, 0), 50 << 20)
_LENGTH = struct.Struct("<Q")


class CudaTarget(Target):
    """Kernels are cubins for the GPU that is here or, given `gpu`, for that one."""

    name = "cuda"
    asynchronous = True

    def __init__(self, options: Options, gpu: cuda_api.Gpu | None = None) -> None:
        if options.cpu:
            raise OptionError("--cpu is for the cpu target. Drop it, or add --target cpu.")
        self.threads, self.precision = options.threads or host.cores(), options.throughout
        try:
            self.gpu = gpu or cuda_api.gpu()
        except UnavailableError:
            self.gpu = _ASSUMED  # enough for a dry run, and `probe` stops any other
        settings = {"kind": "cuda", "arch": self.gpu.arch, "max_threads_per_block": 1024}
        settings |= {"max_shared_memory_per_block": 48 << 10, "thread_warp_size": 32}
        self.tvm = tvm.target.Target(settings, host="llvm")
        tvm.register_global_func("tvm_callback_cuda_compile", _compile_source, override=True)

    @classmethod
    def like(cls, options: Options, kind: Any) -> "CudaTarget":
        return cls(options, kind.gpu)

    def probe(self) -> None:
        cuda_api.require(cuda_api.gpu, cuda_nvcc.version, toolchain.compiler)
        if self.precision in ("tf32", "bf16") and self.gpu.capability < (8, 0):
            raise OptionError(
                f"The {self.gpu.name} has no {self.precision}. Use --precision fp32 or fp16."
            )
        cuda_nvcc.check(self.gpu.arch)
        cuda_api.load_tvm_runtime()

    @property
    def device(self) -> str:
        return self.gpu.name

    @property
    def code(self) -> dict[str, Any]:
        return {"arch": self.gpu.arch, "precision": self.precision, "nvcc": cuda_nvcc.version()}

    @property
    def needs(self) -> dict[str, Any]:
        return {"machine": platform.machine(), "capability": list(self.gpu.capability)}

    @property
    def cache_bytes(self) -> int:
        return self.gpu.l2_bytes // 2

    def dispatch(self, module: Any) -> Any:
        return cuda_dispatch.apply(module, self.tvm)

    def schedule(self, function: Any) -> Any:
        return cuda_schedule.apply(function, self.tvm)

    def guard(self, shape: Sequence[int], dtype: str, bounds: Sequence[int], message: str) -> Any:
        variables = [s.variable for s in sizes.ordered(sizes.symbols_in([*shape, *bounds]))]
        shape, limits = in_tir(shape), [tirx.const(0, "int64") + n for n in in_tir(bounds)]
        indices = te.placeholder(tuple(shape), dtype, "indices")

        def inside(at: Sequence[Any]) -> Any:
            bound = limits[0]
            for axis, size in enumerate(limits[1:], 1):
                bound = tirx.Select(at[-1] == axis, size, bound)
            value = indices(*at).astype("int64")
            return tirx.all(value >= -bound, value < bound)

        def outside(_: Any) -> Any:
            at = [place // math.prod(shape[i + 1 :]) % size for i, size in enumerate(shape)]
            return te.sum(tirx.Select(inside(at), 0, 1), axis=place)

        place, zero = te.reduce_axis((0, math.prod(shape)), "place"), tirx.const(0, dtype)
        safe = te.compute(tuple(shape), lambda *at: tirx.Select(inside(at), indices(*at), zero))
        flag = te.compute((1,), outside, "flag")
        return self.schedule(te.create_prim_func([*variables, indices, safe, flag]))

    def compile(self, function: Any, symbol: str, folder: Path) -> bytes:
        """The host's object file and the kernels' module, one after the other."""
        if fault := cuda_checks.fault(function):
            raise CollageError(fault)
        module = tvm.IRModule({symbol: function.with_attr("global_symbol", symbol)})
        with self.tvm:
            built = tirx.build(module, self.tvm, pipeline=None)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".o") as file:
            built.write_to_file(file.name)
            launcher = Path(file.name).read_bytes()
        if built.imports:
            return _sized(launcher) + self._kernels(built)
        if 0 not in map(sizes.from_expression, function.params[-1].ty.shape):
            raise CollageError("it launches no kernel, so the host would touch device memory")
        return _sized(launcher)  # its result is empty

    def link(self, objects: Sequence[bytes], folder: Path) -> bytes:
        parts = [_take(data) for data in objects]
        scratch = toolchain.compile_source(Path(__file__).with_name("scratch.cc"))
        launchers = toolchain.link([scratch, *(launcher for launcher, _ in parts)], folder)
        library = io.BytesIO()
        with zipfile.ZipFile(library, "w") as archive:
            archive.writestr(zipfile.ZipInfo(HOST_CODE), launchers)
            for index, (_, kernels) in enumerate(parts):
                if kernels:
                    archive.writestr(zipfile.ZipInfo(f"kernels/{index}"), kernels)
        return library.getvalue()

    def _kernels(self, built: Any) -> bytes:
        """TVM's serialized CUDA module: a format, a table of kernels, and the code.

        Where its CUDA runtime is loaded it has called `_compile_source`. Elsewhere the code is
        still source, and is compiled here, so that no module needs a compiler to load.
        """
        (kernels,) = built.imports
        packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(built).numpy().tobytes()
        saved, _ = _take(packed.partition(_sized(b"cuda"))[2])
        form, rest = _take(saved)
        if form != b"cuda":
            return saved
        source = kernels.inspect_source("cuda")
        table = rest.removesuffix(_sized(source.encode()))
        assert table != rest, "this TVM serializes CUDA modules in another way"
        return _sized(b"cubin") + table + _sized(cuda_nvcc.cubin(source, self.gpu.arch))


def _compile_source(source: str) -> bytes:
    target = tvm.target.Target.current(allow_none=True)
    arch = target.attrs.get("arch") if target else None
    return cuda_nvcc.cubin(str(source), str(arch or cuda_api.gpu().arch))


def _sized(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def _take(data: bytes) -> tuple[bytes, bytes]:
    """What `_sized` wrote at the start of `data`, and the rest."""
    end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    return data[_LENGTH.size : end], data[end:]
