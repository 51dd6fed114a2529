"""Builds the GPU cases into modules, each with its right answers. It needs no GPU."""

import contextlib
import fnmatch
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from collage.backends.cudnn.call import CudnnOperation
from collage.backends.registry import BUILT_IN, UNTUNED, Lineup
from collage.cache import Cache, default_folder
from collage.graph import form, layout, sizes
from collage.optimizer.accuracy.magnitudes import beyond_float16
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.candidates.offers import Candidate, OperatorOffers
from collage.optimizer.frontend import samples
from collage.optimizer.frontend.importer import import_model
from collage.optimizer.frontend.job import prepare
from collage.optimizer.lower.build import Builder
from collage.optimizer.lower.steps import Lowering, Port
from collage.runtime.cuda.api import Gpu
from collage.runtime.cuda.plans import Description
from collage.runtime.format import archive
from collage.runtime.program import Program
from collage.runtime.sizes import Bounds
from collage.runtime.spec import Arrays
from collage.settings.options import TOLERANCES, Options
from collage.targets.cuda.target import CudaTarget

from .cases import Case, Mixture, Sketch, mixed
from .verify import NarrowEdges, Saved


@dataclass(frozen=True)
class Built:
    label: str
    contents: archive.Contents
    samples: list[tuple[Arrays, Arrays]]
    """Inputs, and the reference's outputs for them."""
    rtol: float
    graphs: list[Description] = field(default_factory=list)
    """What it asks cuDNN to plan."""


class Workshop:
    """One model, from which any candidates can be built without measuring them."""

    def __init__(
        self, model: Any, backends: Sequence[str], gpu: Gpu | None, folder: Path, **settings: Any
    ) -> None:
        self.options = options = Options.parse(**settings)
        self.job = prepare(model, options)
        self.graph = import_model(self.job.model, self.job.indices)
        if options.precision == "fp16":
            reference = OnnxRuntimeReference(self.job.model, 1)
            self.graph.beyond_float16 = beyond_float16(self.graph, reference, self.job.samples)
        loaded = {name: BUILT_IN[name].load() for name in (*backends, UNTUNED)}
        versions = dict.fromkeys(loaded, "unasked") | {UNTUNED: loaded[UNTUNED].probe()}
        lineup = Lineup("cuda", loaded, versions, tuple(backends))
        self.target, self.cache = CudaTarget(options, gpu), Cache(default_folder())
        self.catalog = Catalog(self.graph, lineup, self.target, {})
        self.builder = Builder(Lowering(self.graph, lineup, self.target), self.cache, folder)
        self._values: list[Arrays] = []

    def candidates(self, backend: str) -> list[Candidate]:
        if backend == "tvm-tuned":
            from . import trials as gpu_trials

            return gpu_trials.drawn(self.catalog)
        offers = self.catalog.offers[backend]
        matches = offers.cover(set(range(len(self.graph.nodes))))
        if isinstance(offers, OperatorOffers):
            matches += offers.merged(matches)
        return list({c.identity: c for m in matches for c in offers.candidates(m)}.values())

    def of_variants(self, backend: str, glob: str) -> list[Candidate]:
        """`glob` is as `Case.variants`."""
        found = self.candidates(backend)
        return [c for c in found if fnmatch.fnmatch(" ".join([c.variant.name, *c.layouts]), glob)]

    def alone(self, candidate: Candidate) -> Built:
        inputs, outputs, symbols = candidate.inputs, candidate.outputs, candidate.group.symbols
        seen = {size for name, _ in inputs for size in self.graph.specs[name].dims}
        inputs += tuple({(s.anchor, layout.PLAIN): 0 for s in symbols if s.dim not in seen})
        names = (candidate.match.pattern, candidate.group.nodes[0].name, candidate.variant.name)
        label = " ".join(names).strip()
        built = self._built(label, self.builder.link([candidate], inputs, outputs), inputs, outputs)
        ranges = {  # from its own inputs, where the model's may be absent
            symbol.name: Bounds(symbol.low, int(symbol.high), spec.name, axis)
            for symbol in symbols
            for spec in built.contents.program.inputs
            for axis, size in enumerate(spec.dims)
            if size == sizes.stored(symbol.dim)
        }
        contents = replace(built.contents, ranges=ranges)
        return replace(built, contents=contents, graphs=_cudnn_graphs([candidate]))

    def whole(self, label: str, candidates: Sequence[Candidate]) -> Built:
        model = self.graph.model
        inputs, outputs = ([(n, layout.PLAIN) for n in ns] for ns in (model.inputs, model.outputs))
        built = self._built(label, self.builder.model(candidates), inputs, outputs)
        original = model.general or model
        region, names = original.region(original.nodes, original.inputs, original.outputs)
        contents = replace(
            built.contents,
            weights={**built.contents.weights, **{n: self.graph.constants[n] for n in names}},
            limits=self.job.indices.limits,
            graph=region.to_blob(),
            graph_weights=names,
            ranges=samples.ranges(model),
        )
        return replace(built, contents=contents, graphs=_cudnn_graphs(candidates))

    def by_prefix(self, instead: dict[str, str]) -> list[Candidate]:
        """Each node on the backend that its name starts with, in the largest groups there are."""
        chosen: list[Candidate] = []
        for prefix, nodes in itertools.groupby(self.graph.nodes, lambda n: n.name.split("/")[0]):
            offers, left = (
                self.catalog.offers[instead.get(prefix, prefix)],
                [n.index for n in nodes],
            )
            while left:
                sizes = range(len(left), 0, -1)
                match = next(m for size in sizes for m in offers.exactly(tuple(left[:size])))
                chosen.append(offers.candidates(match)[0])
                left = left[len(match.group.indices) :]
        return chosen

    def contents(self, program: Program) -> archive.Contents:
        weights = {name: self.graph.constants[name] for name in program.sources}
        return archive.Contents(
            "cuda", 1, self.target.needs, program, weights, {}, {}, b"", b"", ()
        )

    def _built(
        self, label: str, program: Program, inputs: Sequence[Port], outputs: Sequence[Port]
    ) -> Built:
        if not self._values:
            reference = OnnxRuntimeReference(self.job.model, 1)
            self._values = [
                reference.values(s, list(self.graph.variables)) for s in self.job.samples
            ]

        calls = [
            (
                {n: form.as_stored(form.arranged(values[n], f), f) for n, f in inputs},
                {n: form.arranged(values[n], f) for n, f in outputs},
            )
            for values in self._values
        ]
        return Built(label, self.contents(program), calls, TOLERANCES[self.options.precision])


@contextlib.contextmanager
def workshop(
    model: Any, backends: Sequence[str], gpu: Gpu | None = None, **settings: Any
) -> Iterator[Workshop]:
    with tempfile.TemporaryDirectory(prefix="collage-") as folder:
        shop = Workshop(model, backends, gpu, Path(folder), **settings)
        with contextlib.closing(shop.cache):
            yield shop


def of_case(case: Case, gpu: Gpu | None = None) -> list[Built]:
    """Each of the backend's candidates, by itself."""
    settings = {"precision": case.precision, "dims": case.dims}
    with workshop(case.model(), [case.backend], gpu, **settings) as shop:
        candidates = shop.of_variants(case.backend, case.variants)
        if absent := set(case.patterns.split()) - {c.match.pattern for c in candidates}:
            raise AssertionError(f"{case.name}: nothing matched {sorted(absent)}")
        if case.backend == UNTUNED and (gaps := shop.catalog.gaps([UNTUNED])):
            names = [shop.graph.nodes[index].name for index in gaps]
            raise AssertionError(f"{case.name}: TVM has no kernel for {names}")
        shop.builder.compile(candidates)
        return [shop.alone(candidate) for candidate in candidates]


def mixed_module(
    tensorrt: bool, gpu: Gpu | None = None, precision: str = "fp32", batches: str = ""
) -> Built:
    mixed(sketch := Sketch(), "n" if batches else 2)
    backends, dims = ["cudnn", "cublas", "tensorrt"], {"n": batches} if batches else {}
    with workshop(sketch.model(), backends, gpu, precision=precision, dims=dims) as shop:
        chosen = shop.by_prefix({} if tensorrt else {"tensorrt": UNTUNED})
        return shop.whole("+".join(dict.fromkeys(c.backend.name for c in chosen)), chosen)


def narrow_edges_module(
    gpu: Gpu | None = None, precision: str = "fp16", batches: str = ""
) -> Built:
    """Three TensorRT regions in a row, which pass 16-bit images to each other."""
    s = Sketch()
    x = s.op("Relu", s.op("Conv", s.x("n" if batches else 2, 4, 9, 10), s.w(8, 4, 1, 1)))
    y = s.op("Tanh", s.op("Conv", x, s.w(8, 8, 1, 3), pads=[0, 1, 0, 1]))
    s.op("GlobalAveragePool", s.op("Add", x, y))
    dims = {"n": batches} if batches else {}
    with workshop(s.model(), ["tensorrt"], gpu, precision=precision, dims=dims) as shop:
        offers, name = shop.catalog.offers["tensorrt"], f"{precision} edges"
        matches = (offers.exactly((first, first + 1))[0] for first in (0, 2, 4))
        chosen = [
            c for match in matches for c in offers.candidates(match) if c.variant.name == name
        ]
        return shop.whole("three regions", chosen)


def write(case: Case | Mixture | NarrowEdges, gpu: Gpu, folder: Path) -> list[Saved]:
    if isinstance(case, Case):
        modules = of_case(case, gpu)
    elif isinstance(case, NarrowEdges):
        modules = [narrow_edges_module(gpu, case.precision, case.batches)]
    else:
        modules = [mixed_module(case.tensorrt, gpu, batches=case.batches)]
    folder.mkdir()
    saved = []
    for number, built in enumerate(modules):
        archive.write(built.contents, path := folder / f"{number}.collage")
        saved.append(Saved(built.label, path, built.samples, built.rtol, built.graphs))
    return saved


def _cudnn_graphs(candidates: Sequence[Candidate]) -> list[Description]:
    operations = ((c.variant.settings, c.group) for c in candidates)
    return [
        question
        for operation, group in operations
        if isinstance(operation, CudnnOperation) and operation.runtime == "cudnn_graph"
        for question in operation.questions(group)
    ]
