"""Counts one call's launches and casts, from the built program. It needs nvcc, and no GPU.

python -m scripts.gpu.launches                     ResNet-50 and BERT-base, in fp16
python -m scripts.gpu.launches model.onnx --dim batch=1 --precision bf16

Nothing is timed, so these are counts and say nothing of speed.
"""

import argparse
import contextlib
import ctypes
import io
import re
import sys
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from collage.backends.api import View
from collage.backends.registry import UNTUNED
from collage.backends.shared.precision import NARROW_TYPES
from collage.errors import CollageError, UsageError
from collage.graph.form import Form
from collage.graph.group import Group
from collage.graph.layout import PLAIN
from collage.graph.operators import Trait, has
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.lower.steps import CAST, Conversion, Piece, with_conversions
from collage.optimizer.placement.placer import conversions_between
from collage.optimizer.placement.search import dp
from collage.optimizer.placement.search.problem import Option, Problem
from collage.runtime.cuda.api import Gpu
from collage.runtime.cuda.device import HOST_CODE
from collage.runtime.cuda.memory import tensor_of
from collage.runtime.device import as_file
from collage.runtime.ffi import tvm_ffi
from collage.runtime.program import Operand, Program
from collage.runtime.sizes import Sizes, evaluate

from .modules import Workshop, workshop

BACKENDS = ("cudnn", "cublas", UNTUNED)
_MODELS = ("workload:resnet50", "workload:bert")
_NOWHERE = 1 << 20  # an address on the GPU, which the host's code never follows
_ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint64)(lambda _: _NOWHERE)
_TIE = 1e-4
"""Of a launch. Between equal counts, fewer casts win, and then fewer float32 values."""
_NOTE = """\
Nothing was timed. Each is the placement with the fewest launches, of those that give every product
to a library in {precision} where one takes it. A library's call counts as one launch."""


@dataclass(frozen=True)
class Count:
    launches: Counter[str]
    """By backend. Conversions and checks of indices are TVM's."""
    casts: int
    """Those of the launches that only change a value's type, and perhaps its layout."""

    @property
    def total(self) -> int:
        return self.launches.total()


def count(program: Program, sizes: Sizes | None = None) -> Count:
    """For a program with ranges, `sizes` has each symbol's value."""
    launches, casts = Counter[str](), 0
    libraries = {each.symbol: each.runtime.partition("_")[0] for each in program.externals}
    for symbol, number in _launches(program, sizes or {}):
        library = libraries.get(symbol)
        launches[library if library in BACKENDS else UNTUNED] += number
        casts += number * symbol.endswith(CAST)
    return Count(launches, casts)


def _launches(program: Program, sizes: Sizes) -> Iterator[tuple[str, int]]:
    """Each instruction's symbol and launches. Its host code really runs, with its loops.

    That code finds each kernel by name, and here the name is that of a counter.
    """
    made: list[str] = []
    with (
        zipfile.ZipFile(io.BytesIO(program.library)) as parts,
        as_file(parts.read(HOST_CODE)) as so,
    ):
        host = tvm_ffi.load_module(str(so), keep_module_alive=False)
        names = set(re.findall(rb"\b(k[0-9a-f]+\w*?_kernel(?:_\d+)?)\0", so.read_bytes()))
    counters = {name: lambda *_, name=name: made.append(name) for name in map(bytes.decode, names)}
    host["collage_start"](ctypes.cast(_ALLOCATE, ctypes.c_void_p).value)

    def argument(operand: Operand) -> Any:
        shape = evaluate(operand.shape, sizes)
        return shape[0] if operand.kind == "size" else _tensor(shape, operand.dtype)

    libraries = {each.symbol for each in program.externals}
    with _registered(counters | {"__tvm_set_device": lambda *_: None}):
        for instruction in program.instructions:
            if instruction.symbol in libraries:
                yield instruction.symbol, 1
            else:
                made.clear()
                host[instruction.symbol](
                    *(argument(program.operands[n]) for n in instruction.operands)
                )
                yield instruction.symbol, len(made)


def _tensor(shape: Sequence[int], dtype: str) -> Any:
    layout = {"shape": tuple(shape), "typestr": np.dtype(dtype).str, "data": (_NOWHERE, False)}
    return tensor_of(np.asarray(SimpleNamespace(__array_interface__=layout)), 0)


@contextlib.contextmanager
def _registered(functions: Mapping[str, Callable[..., None]]) -> Iterator[None]:
    before = {name: tvm_ffi.get_global_func(name, allow_missing=True) for name in functions}
    for name, function in functions.items():
        tvm_ffi.register_global_func(name, function, override=True)
    try:
        yield
    finally:
        for name, old in before.items():
            tvm_ffi.remove_global_func(name)
            if old is not None:
                tvm_ffi.register_global_func(name, old)


def fewest_launches(shop: Workshop) -> list[Candidate]:
    """In execution order.

    A step is taken for one launch until it has been built. So only what is chosen gets compiled,
    and the search runs again if that turns out to launch more.
    """
    shop.catalog.add_usual()
    graph, offered = shop.graph, _with_narrow_products(shop.catalog.candidates)
    conversions = list(conversions_between(offered, graph.model))
    lowering, built = shop.builder.lowering, dict[str, int]()
    given, wanted = ([(n, PLAIN) for n in ns] for ns in (graph.model.inputs, graph.model.outputs))
    pieces: list[Piece] = [*offered, *conversions]
    steps = {piece: lowering.steps(piece) for piece in pieces}

    def cost(piece: Piece) -> float:
        own = (s for s in steps[piece] if not isinstance(s.kernel, View) and not s.shared)
        wide = sum(not Form(form).dtype for _, form in (*piece.inputs, *piece.outputs))
        ties = 4 if isinstance(piece, Conversion) else wide
        return sum(built.get(step.symbol, 1) for step in own) + _TIE * ties

    while True:
        problem = Problem(
            len(graph.nodes),
            [Option(c.group.indices, cost(c), "", c.inputs, c.outputs) for c in offered],
            graph.producers,
            dict(given),
            {name: form for name, form in wanted if name in graph.producers},
            {(c.value, c.source, c.layout): cost(c) for c in conversions},
        )
        chosen = [offered[index] for index in dp.solve(problem).chosen]
        program = shop.builder.link(with_conversions(chosen, given, wanted), given, wanted)
        kernels = dict(_launches(program, typical_sizes(shop)))
        if all(built.get(symbol, 1) == number for symbol, number in kernels.items()):
            return chosen
        built.update(kernels)


def typical_sizes(shop: Workshop) -> Sizes:
    every = Group(shop.graph, tuple(range(len(shop.graph.nodes))))
    return {symbol.name: symbol.points[0] for symbol in every.symbols}


def _with_narrow_products(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Or the fewest launches would be those of a model that stays in float32, with no casts."""

    def products(candidate: Candidate) -> set[int]:
        return {node.index for node in candidate.group.nodes if has(node.source, Trait.PRODUCT)}

    narrow = {
        c: None
        for c in candidates
        if c.backend.name != UNTUNED and any(Form(form).dtype for form in c.layouts)
    }
    taken = set().union(*map(products, narrow))
    return [c for c in candidates if c in narrow or taken.isdisjoint(products(c))]


def _table(counts: Mapping[str, Count]) -> str:
    rows: list[tuple[str, ...]] = [("model", "launches", "casts", *BACKENDS)]
    for name, each in counts.items():
        numbers = (each.total, each.casts, *(each.launches[backend] for backend in BACKENDS))
        rows.append((name, *map(str, numbers)))
    width = max(len(name) for name, *_ in rows)
    return "\n".join(
        name.ljust(width) + "".join(cell.rjust(10) for cell in cells) for name, *cells in rows
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", default=_MODELS, metavar="MODEL", help=f"default: {' '.join(_MODELS)}")
    add("--dim", nargs="+", default=[], metavar="NAME=SIZE", help="of those models")
    add("--precision", default="fp16", choices=NARROW_TYPES, help="default: fp16")
    add("--arch", default="sm_90", help="the GPU to build for (default: sm_90)")
    flags = parser.parse_args()
    if not (arch := re.fullmatch(r"sm_(\d+)(\d)", flags.arch)):
        parser.error(f"--arch must be like sm_90, not {flags.arch!r}.")
    gpu, counts = Gpu(flags.arch, (int(arch[1]), int(arch[2])), 0), {}
    try:
        for model in flags.models:
            with workshop(model, BACKENDS, gpu, precision=flags.precision, dims=flags.dim) as shop:
                counts[model] = count(
                    shop.builder.model(fewest_launches(shop)), typical_sizes(shop)
                )
    except (CollageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError | OSError) else 1
    print(_table(counts), _NOTE.format(precision=flags.precision), sep="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
