"""A module as the C++ tables of tables.h, and its weights as one file."""

from collections.abc import Iterable
from typing import IO, Any

from collage.runtime.cpu.device import CpuDevice
from collage.runtime.cpu.memory import ALIGNMENT
from collage.runtime.format.archive import Branch, Contents
from collage.runtime.module import usual_threads
from collage.runtime.native.arrays import type_number
from collage.runtime.native.table import Table
from collage.runtime.packing import Weight
from collage.runtime.program import BUILT_IN, BaseProgram, Program
from collage.runtime.routing import Routing
from collage.runtime.spec import TensorSpec
from collage.tools.c_library.weights import Packed, WeightFile

_AVX, _AVX512 = 0x6, 0xE6
_FEATURES = {
    "sse2": (1, 0, 3, 26, 0),
    **{n: (1, 0, 2, bit, 0) for n, bit in {"ssse3": 9, "cx16": 13, "sse4_1": 19}.items()},
    **{n: (1, 0, 2, bit, 0) for n, bit in {"sse4_2": 20, "movbe": 22, "popcnt": 23}.items()},
    **{n: (1, 0, 2, bit, _AVX) for n, bit in {"fma": 12, "avx": 28, "f16c": 29}.items()},
    "abm": (0x80000001, 0, 2, 5, 0),
    "bmi1": (7, 0, 1, 3, 0),
    "avx2": (7, 0, 1, 5, _AVX),
    "bmi2": (7, 0, 1, 8, 0),
    **{f"avx512{n}": (7, 0, 1, bit, _AVX512) for n, bit in {"f": 16, "dq": 17, "cd": 28}.items()},
    **{f"avx512{n}": (7, 0, 1, bit, _AVX512) for n, bit in {"bw": 30, "vl": 31}.items()},
    "avx512_vnni": (7, 0, 2, 11, _AVX512),
    "avx_vnni": (7, 1, 0, 4, _AVX),
    "avx512_bf16": (7, 1, 0, 5, _AVX512),
    "asimd": (0, 0, 0, 1, 0),
    "asimddp": (0, 0, 0, 20, 0),
}
"""By Linux's names, as `Feature` has them."""


def source(contents: Contents, weights: IO[bytes]) -> str:
    """Writes the weights too."""
    return _Writer(contents, weights).source()


def _text(words: str) -> str:
    """Names are the model's own, so every byte is escaped."""
    return '"' + "".join(f"\\{byte:03o}" for byte in words.encode(errors="replace")) + '"'


def _item(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


class _Writer:
    def __init__(self, contents: Contents, weights: IO[bytes]) -> None:
        self._contents, self._file = contents, weights
        self._defaults = {
            at: Weight(own, array.shape, array.dtype.name)
            for at, spec in enumerate(contents.inputs)
            if (own := contents.defaults.get(spec.name)) is not None
            for array in [contents.weights[own]]
        }
        read = (weight for program in contents.every_program for weight in program.weights)
        self._stored = WeightFile(contents.weights, [*self._defaults.values(), *read], weights)
        self._numbered: dict[Packed, int] = {}
        self._memory = 0
        self._weights: list[str] = []
        self._arrays: list[str] = []

    def source(self) -> str:
        contents = self._contents
        levels, pairs = list(map(self._level, contents.levels)), contents.kept
        defaults = [
            _item(at, self._weight(weight), self._span("int64_t", weight.shape))
            for at, weight in self._defaults.items()
        ]
        every = [spec for branch in contents.every_branch for spec in branch.program.inputs]
        inputs = [self._port(spec, every, pairs.values()) for spec in contents.inputs]
        outputs = [self._port(spec, [], pairs) for spec in contents.program.outputs]
        tables = _item(
            "connect",
            self._file.tell(),
            self._memory,
            usual_threads(contents) or 0,
            self._span("collage_port", inputs),
            self._span("collage_port", outputs),
            self._span("Stored", (_item(*each) for each in self._stored.stored)),
            self._span("Weight", self._weights),
            self._span("Default", defaults),
            self._span("Level", levels),
        )
        kernels = (
            f'extern "C" int __tvm_ffi_{symbol}(void*, const Argument*, int32_t, Argument*);'
            for symbol in sorted(contents.objects)
        )
        lines = *kernels, *self._arrays, f"const Tables kTables{tables};"
        return "\n".join(['#include "services.h"', "namespace collage {", *lines, "}\n"])

    def _level(self, needs: dict[str, Any]) -> str:
        routing = Routing(self._contents, needs, threads=usual_threads(self._contents))
        features = (_item(_text(flag), *_FEATURES[flag]) for flag in needs["flags"])
        programs = [self._program(routing, *pair) for pair in routing.programs]
        table = self._array("int64_t", literals(routing.numbers.tolist()))
        return _item(self._span("Feature", features), table, self._span("Code", programs))

    def _program(self, routing: Routing, route: Branch, program: BaseProgram) -> str:
        assert isinstance(program, Program)
        table = Table(program, CpuDevice(1, shared=True), 1, routing.symbols(route))
        symbols = (each.symbol for each in program.instructions)
        return _item(
            self._array("int64_t", literals(table.numbers.tolist())),
            self._span("int", map(self._weight, program.weights)),
            self._span(
                "Entry", ("nullptr" if s in BUILT_IN else f"__tvm_ffi_{s}" for s in symbols)
            ),
            int(routing.is_reserve(route)),
        )

    def _port(self, spec: TensorSpec, others: list[TensorSpec], kept: Iterable[str]) -> str:
        """A size is a number only if it is that in every branch."""
        shapes = [own.dims for own in (spec, *others) if own.name == spec.name]
        sizes = (column[0] if len(set(column)) == 1 else -1 for column in zip(*shapes, strict=True))
        shape = self._array("int64_t", (n if isinstance(n, int) else -1 for n in sizes))
        kind = len(spec.dims), type_number(spec.dtype), int(spec.name in kept)
        return _item(_text(spec.name), _text(spec.describe()), shape, *kind)

    def _weight(self, weight: Weight) -> int:
        if (packed := self._stored.packed[weight]) not in self._numbered:
            self._numbered[packed] = len(self._weights)
            recipe = self._array("int64_t", packed.recipe)
            self._weights.append(_item(packed.stored, self._memory, recipe))
            self._memory += packed.bytes + -packed.bytes % ALIGNMENT
        return self._numbered[packed]

    def _span(self, kind: str, items: Iterable[object]) -> str:
        listed = list(items)
        return _item(self._array(kind, listed), len(listed))

    def _array(self, kind: str, items: Iterable[object]) -> str:
        if not (listed := list(items)):
            return "nullptr"
        self._arrays.append(f"static const {kind} a{len(self._arrays)}[] = {_item(*listed)};")
        return f"a{len(self._arrays) - 1}"


def literals(numbers: Iterable[int]) -> Iterable[object]:
    return ("INT64_MIN" if number == -(2**63) else number for number in numbers)
