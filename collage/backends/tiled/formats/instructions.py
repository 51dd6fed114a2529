"""One step of a product in each number format: the sums so far, plus a short dot product.

Each takes the sums, a run of the left operand as one 32-bit word in every lane, and the weights.
"""

from collections.abc import Callable

from tvm import tirx

from collage.backends.shared.numbers import Expr, bits_as, cast, lanes_of, vector_of

Step = Callable[[Expr, Expr], Expr]

VDPBF16PS = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define linkonce_odr hidden <16 x float> @collage_vdpbf16ps(
    <16 x float> %sums, <16 x i32> %left, <16 x i32> %right) alwaysinline {
  %a = bitcast <16 x i32> %left to <32 x bfloat>
  %b = bitcast <16 x i32> %right to <32 x bfloat>
  %result = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %sums, <32 x bfloat> %a, <32 x bfloat> %b)
  ret <16 x float> %result
}
"""
"""In LLVM's own language, because TVM cannot write its type for bfloat16."""


def two_multiply_adds(sums: Expr, left: Expr, right: Expr) -> Expr:
    """A bfloat16 is the upper half of a float32, so a shift or a mask takes one from a pair."""
    left, right = bits_as("uint32", left), bits_as("uint32", right)
    upper = vector_of(0xFFFF0000, "uint32", lanes_of(sums))
    sums = bits_as("float32", left & upper) * bits_as("float32", right & upper) + sums
    return bits_as("float32", left << 16) * bits_as("float32", right << 16) + sums


def vdpbf16ps(sums: Expr, left: Expr, right: Expr) -> Expr:
    words = bits_as("int32", right)
    return tirx.call_pure_extern("float32x16", "collage_vdpbf16ps", sums, left, words)


def pmaddwd(intrinsic: str, sums: Expr, left: Expr, right: Expr) -> Expr:
    """In 16 bits. Weights that are bytes are widened."""
    operands = bits_as("int16", left), cast("int16", right)
    return tirx.call_llvm_pure_intrin(str(sums.ty.dtype), intrinsic, *operands) + sums


def pmaddubsw(intrinsic: str, unsigned: Expr, signed: Expr) -> Expr:
    """Products of bytes, added up in pairs, in 16 bits. Large ones saturate."""
    unsigned = bits_as("int8", unsigned)
    return tirx.call_llvm_pure_intrin(f"int16x{lanes_of(signed) // 2}", intrinsic, unsigned, signed)


def widened(intrinsic: str, sums: Expr, halves: Expr) -> Expr:
    return pmaddwd(intrinsic, sums, halves, vector_of(1, "int16", lanes_of(halves)))


def by_halves(halves: Step, widen: Step, sums: Expr, *operands: Expr) -> Expr:
    """Bytes with no VNNI, a word or several. Only weights within `Limits` do not saturate."""
    first, *rest = map(halves, operands[::2], operands[1::2])
    return widen(sums, sum(rest, first))


def accumulating(intrinsic: str, dtype: str, sums: Expr, left: Expr, right: Expr) -> Expr:
    """VNNI's `vpdpbusd` and `vpdpwssd`, or NEON's `sdot`."""
    operands = sums, bits_as(dtype, left), cast(dtype, right)
    return tirx.call_llvm_pure_intrin(str(sums.ty.dtype), intrinsic, *operands)
