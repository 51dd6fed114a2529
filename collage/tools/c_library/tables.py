"""A module as the C++ tables of tables.h, and its weights as one file."""

import zlib
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from onnx import helper

from collage.runtime import state
from collage.runtime.cpu.device import CpuDevice
from collage.runtime.cpu.memory import ALIGNMENT
from collage.runtime.executor.table import Table
from collage.runtime.format.archive import Branch, Contents
from collage.runtime.packing import Weight
from collage.runtime.program import Program
from collage.runtime.route import Route
from collage.runtime.sizes import Bounds
from collage.runtime.spec import TensorSpec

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


def type_number(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def source(contents: Contents, weights: IO[bytes]) -> str:
    """Writes the packed weights too."""
    return _Writer(contents, weights).source()


def _text(words: str) -> str:
    """Names are the model's own, so every byte is escaped."""
    return '"' + "".join(f"\\{byte:03o}" for byte in words.encode(errors="replace")) + '"'


def _item(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


class _Writer:
    def __init__(self, contents: Contents, weights: IO[bytes]) -> None:
        self._contents, self._file, self._checksum = contents, weights, 0
        self._offsets: dict[Weight, int] = {}
        self._lines = ['#include "tables.h"']
        self._inputs = {spec.name: number for number, spec in enumerate(contents.inputs)}
        self._outputs = {s.name: number for number, s in enumerate(contents.program.outputs)}
        self._pairs = contents.kept

    def source(self) -> str:
        contents, levels = self._contents, self._contents.levels
        programs = [
            self._program(branch, number, levels.index(branch.needs))
            for branch in contents.routes
            for number in range(len(branch.programs))
        ]
        defaults = [
            _item(
                self._inputs[name],
                self._offset(Weight(own, a.shape, a.dtype.name)),
                self._numbers(a.shape),
            )
            for name, own in contents.defaults.items()
            if name in self._inputs
            for a in [contents.weights[own]]
        ]
        features = (
            self._span("Feature", (_item(_text(flag), *_FEATURES[flag]) for flag in needs["flags"]))
            for needs in levels
        )
        states = (
            _item(self._inputs[name], self._outputs[out]) for out, name in self._pairs.items()
        )
        flag = next(
            (s for s in contents.inputs if s.name == state.USES_CACHE and s.dtype == "bool"), None
        )
        every = [spec for branch in contents.every_branch for spec in branch.program.inputs]
        tables = _item(
            self._file.tell(),
            self._checksum,
            contents.threads,
            self._inputs[flag.name] if flag else -1,
            self._span(
                "collage_port",
                (self._port(s, every, self._pairs.values()) for s in contents.inputs),
            ),
            self._span(
                "collage_port", (self._port(s, [], self._pairs) for s in contents.program.outputs)
            ),
            self._span("Default", defaults),
            self._span("State", states),
            self._span("Span<Feature>", list(features)),
            self._span("Program", programs),
        )
        kernels = sorted(contents.objects)
        declared = (
            f'extern "C" int __tvm_ffi_{k}(void*, const TVMFFIAny*, int32_t, TVMFFIAny*);'
            for k in kernels
        )
        head, *arrays = self._lines
        return "\n".join(
            [
                head,
                *declared,
                "namespace collage {",
                *arrays,
                f"const Tables kTables{tables};",
                "}\n",
            ]
        )

    def _program(self, branch: Branch, number: int, level: int) -> str:
        program = branch.programs[number]
        assert isinstance(program, Program)
        table = Table(program, Route(branch).admission(number, {}), CpuDevice(1, shared=True))
        when = (
            _item(self._inputs[name], int(choice.others), self._numbers(choice.values))
            for name, choice in branch.when.items()
        )
        rooms = (
            _item(at, table.symbols[state.room(name)], program.in_place[name])
            for at, name in enumerate(self._pairs.values())
            if name in program.in_place
        )
        return _item(
            level,
            _text(_described(branch.ranges)),
            self._numbers(table.numbers.tolist()),
            self._numbers(map(self._offset, program.weights)),
            self._span(
                "TVMFFISafeCallType", (f"__tvm_ffi_{i.symbol}" for i in program.instructions)
            ),
            self._span("int", (self._inputs[spec.name] for spec in program.inputs)),
            self._span("Choice", list(when)),
            self._span("Room", rooms),
            table.symbols.get(state.LAST, -1),
        )

    def _port(self, spec: TensorSpec, others: list[TensorSpec], kept: Iterable[str]) -> str:
        """A size is a number only if it is that in every branch."""
        shapes = [own.dims for own in (spec, *others) if own.name == spec.name]
        sizes = (column[0] if len(set(column)) == 1 else -1 for column in zip(*shapes, strict=True))
        shape = self._array("int64_t", (n if isinstance(n, int) else -1 for n in sizes))
        kind = len(spec.dims), type_number(spec.dtype), int(spec.name in kept)
        return _item(_text(spec.name), _text(spec.describe()), shape, *kind)

    def _offset(self, weight: Weight) -> int:
        if weight not in self._offsets:
            self._offsets[weight] = self._file.tell()
            packed = np.ascontiguousarray(
                weight.pack(self._contents.weights[weight.source]), weight.dtype
            )
            for data in (packed.reshape(-1).view(np.uint8).data, bytes(-weight.nbytes % ALIGNMENT)):
                self._file.write(data)
                self._checksum = zlib.crc32(data, self._checksum)
        return self._offsets[weight]

    def _numbers(self, numbers: Iterable[int]) -> str:
        return self._span("int64_t", ("INT64_MIN" if n == -(2**63) else int(n) for n in numbers))

    def _span(self, kind: str, items: Iterable[object]) -> str:
        listed = list(items)
        return _item(self._array(kind, listed), len(listed))

    def _array(self, kind: str, items: Iterable[object]) -> str:
        if not (listed := list(items)):
            return "nullptr"
        self._lines.append(f"static const {kind} a{len(self._lines)}[] = {_item(*listed)};")
        return f"a{len(self._lines) - 1}"


def _described(ranges: dict[str, Bounds]) -> str:
    return ", ".join(f"{name}={bounds}" for name, bounds in ranges.items()) or "it has none"
