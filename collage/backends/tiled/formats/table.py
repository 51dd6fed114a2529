"""The number formats. Each is one record: its instruction, packing, rounding and CPU features."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from collage.backends.api import Calibration
from collage.backends.shared.numbers import BFLOAT16
from collage.backends.tiled.formats import instructions
from collage.backends.tiled.formats.base import Format
from collage.backends.tiled.formats.fitting.weights import BYTES, FOURS, PAIRS, Limits
from collage.backends.tiled.formats.integers import IntegerFormat
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

FLOAT32 = Format()
_BF16 = Format("bf16", BFLOAT16, "float32", 2, Weight.bfloat16, precision="bf16")
_BFLOAT16 = (
    replace(
        _BF16,
        name="bf16 dot",
        dot=instructions.vdpbf16ps,
        llvm=instructions.VDPBF16PS,
        lanes=16,
        needs=frozenset({"avx512_bf16"}),
    ),
    replace(_BF16, dot=instructions.two_multiply_adds, held=2, spare=3),
)
_WEIGHTS_ONLY = Format(precision="int8"), Format(precision="int4")
"""The weights are widened as they are read, and multiplied in float32."""
_INT8 = IntegerFormat("int8", "uint8", "int32", 4, Weight.signed, precision="int8", limits=BYTES)
_INT16 = IntegerFormat("int16", "int16", "int32", 2, Weight.signed, precision="int16")


def _bytes(name: str, left: str, lanes: int, extension: str, intrinsic: str) -> IntegerFormat:
    dot = functools.partial(instructions.accumulating, intrinsic, "int8")
    return replace(_INT8, name=name, left=left, dot=dot, lanes=lanes, needs=frozenset([extension]))


def _halves(lanes: int, intrinsic: str, extension: str = "") -> IntegerFormat:
    row = replace(_INT16, lanes=lanes, machine="x86_64")
    if not extension:
        return replace(row, dot=functools.partial(instructions.pmaddwd, intrinsic), spare=2)
    dot = functools.partial(instructions.accumulating, intrinsic, "int16")
    return replace(row, name="int16 vnni", dot=dot, needs=frozenset([extension]))


def _limited(name: str, limits: Limits, lanes: int, multiply: str, widen: str) -> IntegerFormat:
    steps = (
        functools.partial(instructions.pmaddubsw, multiply),
        functools.partial(instructions.widened, widen),
    )
    dot, words = functools.partial(instructions.by_halves, *steps), len(limits.lanes) // 4
    row = replace(_INT8, name=name, dot=dot, lanes=lanes, machine="x86_64", limits=limits)
    return replace(row, held=words, spare=2 * words + 1, words=words, by_halves=steps)


_BYTES = (
    _bytes("int8 vnni", "uint8", 16, "avx512_vnni", "llvm.x86.avx512.vpdpbusd.512"),
    _bytes("int8 vnni", "uint8", 8, "avx_vnni", "llvm.x86.avx512.vpdpbusd.256"),
    _bytes("int8 sdot", "int8", 4, "asimddp", "llvm.aarch64.neon.sdot"),
)
_LIMITED_BYTES = tuple(
    _limited(name, limits, *intrinsics)
    for name, limits in (("int8 in fours", FOURS), ("int8 in pairs", PAIRS))
    for intrinsics in (
        (16, "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
        (8, "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    )
)
_HALVES = (
    _halves(16, "llvm.x86.avx512.vpdpwssd.512", "avx512_vnni"),
    _halves(8, "llvm.x86.avx512.vpdpwssd.256", "avx_vnni"),
    _halves(16, "llvm.x86.avx512.pmaddw.d.512"),
    _halves(8, "llvm.x86.avx2.pmadd.wd"),
    _halves(4, "llvm.x86.sse2.pmadd.wd"),
)
"""In each of these, the fastest first."""


F = TypeVar("F", bound=Format)


def _on(cpu: CpuTarget, rows: Iterable[F]) -> list[F]:
    return [row for row in rows if row.runs_on(cpu)]


def integer(cpu: CpuTarget) -> list[IntegerFormat]:
    """The rows for products of bytes, fastest first. Within their limits, all give equal sums."""
    return [*(_on(cpu, _BYTES) or _on(cpu, _LIMITED_BYTES)), *_on(cpu, _HALVES)[:1]]


def worth_measuring(cpu: CpuTarget, calibration: Calibration | None) -> list[Format]:
    """Those that an error budget allows or, with none, float32 and the precision asked for."""
    if calibration is None:
        return [
            FLOAT32,
            *(row for row in _on(cpu, _BFLOAT16)[:1] if row.precision == cpu.precision),
        ]
    rows = [*_WEIGHTS_ONLY, *integer(cpu), *_on(cpu, _BFLOAT16[:1])]
    allowed = (row for row in rows if row.precision in calibration.formats)
    return [replace(row, calibration=calibration) for row in allowed]
