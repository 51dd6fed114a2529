"""The CPU target."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from collage.errors import OptionError
from collage.graph import sizes
from collage.graph.graph import in_tir
from collage.runtime import host
from collage.settings.options import Options
from collage.targets import toolchain
from collage.targets.base import Target
from collage.targets.cpu import dispatch as cpu_dispatch
from collage.targets.cpu import schedule as cpu_schedule
from collage.targets.cpu import team

_MOST_CACHE_A_CORE = 4 << 20

# Each x86-64 level's additions, as Linux names them.
_LEVELS = {
    "x86-64": "sse2",
    "x86-64-v2": "cx16 popcnt ssse3 sse4_1 sse4_2",
    "x86-64-v3": "abm avx avx2 bmi1 bmi2 f16c fma movbe",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
}
_EXTENSIONS = {
    "avx512_bf16": "+avx512bf16",
    "avx512_vnni": "+avx512vnni",
    "avx_vnni": "+avxvnni",
    "asimddp": "+dotprod",
}
"""Instructions in no level, by Linux's names and LLVM's. A kernel asks for those that it uses."""


class CpuTarget(Target):
    """Code is built for an instruction set level, not a model of CPU, so that modules travel."""

    name = "cpu"

    def __init__(self, options: Options, processor: host.Processor | None = None) -> None:
        self.processor = processor or host.processor()
        self.threads = options.threads or self.processor.cores
        levels = _levels(self.processor)
        self.level = options.cpu or list(levels)[-1]
        if self.level not in levels:
            raise OptionError(
                f"This machine cannot measure code for --cpu {self.level}. "
                f"Choose from: {', '.join(levels)}."
            )
        self._flags = levels[self.level]
        self.lanes = 16 if "avx512f" in self._flags else 8 if "avx2" in self._flags else 4
        self.registers = 32 if {"avx512f", "asimd"} & self._flags else 16
        self.precision = options.throughout
        self.extensions = self.processor.flags.intersection(() if options.cpu else _EXTENSIONS)
        self.private_cache = self.processor.l2_bytes
        settings: dict[str, Any] = {"kind": "llvm", "mcpu": self.level}
        if self.level == "neon":
            settings |= {"mtriple": "aarch64-linux-gnu", "mcpu": "generic", "mattr": ["+neon"]}
        elif self.lanes == 16:
            settings["mattr"] = ["-prefer-256-bit"]
        self._settings = settings
        self.tvm = self._extended(())

    @classmethod
    def like(cls, options: Options, kind: Any) -> "CpuTarget":
        return cls(options, kind.processor)

    def probe(self) -> None:
        toolchain.compiler()

    @property
    def device(self) -> str:
        return self.processor.name

    @property
    def code(self) -> dict[str, Any]:
        return {"level": self.level, "threads": self.threads, "l2": self.private_cache}

    @property
    def needs(self) -> dict[str, Any]:
        return {"machine": self.processor.machine, "flags": sorted(self._flags)}

    @property
    def cache_bytes(self) -> int:
        # A virtual machine is told the whole cache's size, but shares it with cores that it lacks.
        return min(self.processor.l3_bytes // 2, self.processor.cores * _MOST_CACHE_A_CORE)

    def dispatch(self, module: Any) -> Any:
        return cpu_dispatch.apply(module)

    def schedule(self, function: Any) -> Any:
        return cpu_schedule.apply(function, self.lanes)

    def _extended(self, extensions: Sequence[str]) -> Any:
        features = [*self._settings.get("mattr", ()), *(_EXTENSIONS[name] for name in extensions)]
        target = tvm.target.Target(self._settings | ({"mattr": features} if features else {}))
        return target.with_host(target)

    def guard(self, shape: Sequence[int], dtype: str, bounds: Sequence[int], message: str) -> Any:
        variables = [s.variable for s in sizes.ordered(sizes.symbols_in([*shape, *bounds]))]
        count, rows = (
            tirx.Cast("int64", n) for n in (math.prod(shape), math.prod(shape) // len(bounds))
        )
        tensor = tirx.decl_buffer(in_tir(shape), dtype, "indices", layout=None)
        flat = tirx.decl_buffer((count,), dtype, "flat", layout=None)
        row, inside = tirx.Var("row", "int64"), []
        for axis, bound in enumerate(in_tir(bounds)):
            value = tirx.Cast("int64", tirx.BufferLoad(flat, [row * len(bounds) + axis]))
            inside += [value >= -bound, value < bound]
        kind, text = tvm.ir.StringImm("IndexError"), tvm.ir.StringImm(message)
        check = tirx.AssertStmt(tirx.all(*inside), kind, [text])
        loop = tirx.For(row, tirx.const(0, "int64"), rows, tirx.ForKind.SERIAL, check)
        body = tirx.SeqStmt([tirx.DeclBuffer(flat, data=tirx.buffer_data(tensor)), loop])
        return tirx.PrimFunc([*variables, tensor], body).with_attr("collage.explicit", True)

    def compile(self, function: Any, symbol: str, folder: Path) -> bytes:
        module = tvm.IRModule({symbol: team.connected(function).with_attr("global_symbol", symbol)})
        if "collage.explicit" in function.attrs:
            passes, target = tirx.transform, self._extended(function.attrs.get("collage.needs", ()))
            for step in (
                passes.BindTarget(target),
                passes.MakePackedAPI(),
                passes.LowerTVMBuiltin(),
                passes.LowerIntrin(),
            ):
                module = step(module)
            built = tvm.get_global_func("target.build.llvm")(module, target)
        else:
            try:
                built = tirx.build(module, self.tvm, pipeline=None)
            except tvm.error.InternalError:  # some vectors of booleans become invalid LLVM
                scalar = tirx.transform.VectorizeLoop(False)(module)
                built = tirx.build(scalar, self.tvm, pipeline=None)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".o") as file:
            built.write_to_file(file.name)
            return Path(file.name).read_bytes()

    def link(self, objects: Sequence[bytes], folder: Path) -> bytes:
        # The default linker takes three times as long, mostly to read the C++ library's symbols.
        linker = ["-fuse-ld=gold"] if shutil.which("ld.gold") else []
        return toolchain.link(objects, folder, *linker) if objects else b""


def _levels(processor: host.Processor) -> dict[str, frozenset[str]]:
    """The levels that a CPU can run, lowest first, each with all the flags that it needs."""
    if processor.machine == "aarch64":
        return {"neon": frozenset(["asimd"])}
    levels, flags = {}, frozenset[str]()
    for level, added in _LEVELS.items():
        flags |= frozenset(added.split())
        if flags <= processor.flags:
            levels[level] = flags
    if not levels:
        raise OptionError(f"Collage runs on x86-64 and AArch64 Linux, not {processor.machine}.")
    return levels
