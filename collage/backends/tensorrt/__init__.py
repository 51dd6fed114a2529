"""TensorRT, as an engine."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from collage.backends.api import Calibration, Engine, ExternalKernel, Kernel, Match, Narrow, Variant
from collage.backends.shared import lost_nan, onnx_precision
from collage.backends.shared.nvidia import NvidiaBackend
from collage.backends.shared.precision import NARROW_TYPES
from collage.backends.shared.rules import finite
from collage.backends.tensorrt import edges, narrow, profiles, spelling, widths
from collage.backends.tensorrt.operators import PUBLISHED
from collage.cache import digest
from collage.errors import UnavailableError
from collage.graph.graph import Graph, Node
from collage.graph.group import Group
from collage.graph.intervals import Interval
from collage.graph.model import subgraphs
from collage.runtime.cuda import api as cuda_api
from collage.runtime.externals import tensorrt as runtime
from collage.targets.base import Target

_BUILD_SECONDS = 3600.0
_LARGEST_CACHED = 900 << 20  # SQLite holds up to 1 GB in a row
_LARGEST_TO_ASK_WITH = 256 << 20  # bytes of one weight; a larger one is declared as an input
_FLOATS = ("float32", "float16")
# CUDA's max and min give the operand that is a number, and TensorRT promises nothing else.
_PICKING = {"Clip", "HardSigmoid", "Max", "Min", "Relu"}
_PICKING |= {"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"}


class TensorRt(NvidiaBackend, Engine):
    name = "tensorrt"
    forkable = False  # its parser uses the GPU

    def __init__(self) -> None:
        self._reasons: dict[str, str | None] = {}
        self._decided: dict[str, tuple[Graph, widths.Widths]] = {}

    def probe(self) -> str:
        return str(cuda_api.require(cuda_api.gpu, runtime.library)[1].__version__)

    def sources(self) -> Sequence[Path]:
        return [Path(__file__).parent, Path(runtime.__file__), Path(onnx_precision.__file__)]

    def caveat(self) -> str | None:
        if self._has_parser:
            return None
        return "its parser cannot run here, so its regions follow its published operator list"

    def refuses(self, node: Node, group: Group) -> str | None:
        if node.signature not in self._reasons:
            self._reasons[node.signature] = self._reason(node, group)
        return self._reasons[node.signature]

    def apart(self, graph: Graph) -> set[int]:
        return lost_nan.exposed(graph, _loses_nan)

    def variants(self, match: Match, target: Target) -> list[Variant]:
        group, precision, found = match.group, target.precision, list[Variant]()
        if precision in NARROW_TYPES:
            found += narrow.variants(group, self._widths(group, precision), precision)
        return _guarded(group, found or [Variant()])

    def narrow_variants(
        self, match: Match, target: Target, calibration: Calibration
    ) -> Iterator[Variant]:
        """bf16 is no faster than fp16 and has fewer digits, so it must narrow more products."""
        group, covered = match.group, frozenset[int]()
        for precision in (name for name in NARROW_TYPES if name in calibration.formats):
            decided = self._widths(group, precision)
            if (products := decided.products & group.members) - covered:
                covered = products
                for variant in _guarded(group, narrow.variants(group, decided, precision)):
                    yield replace(variant, narrow=Narrow(precision, variant.settings.method))

    def lower(self, match: Match, variant: Variant, target: Target) -> Kernel:
        group, model = match.group, match.group.graph.model
        region, weights = model.region([n.source for n in group.nodes], group.inputs, group.outputs)
        proto, profile = onnx.ModelProto.FromString(region.model), profiles.of(group, region.fed)
        if variant.settings:
            names = narrow.apply(proto, group, variant)
            region, profile = edges.in_forms(region, profile, variant.layouts, names)
        profiles.carry_sizes(proto)
        spelling.spell_out(proto)
        region = replace(region, model=proto.SerializeToString())
        plan = runtime.StoredEngine(region, target.precision != "fp32", profile)
        if self.measurer:
            engine = self._engine(plan, [model.constants[name] for name in weights])
            plan = replace(plan, version=runtime.library().__version__, engine=engine)
        return ExternalKernel(group.inputs, "tensorrt", plan.to_blob(), weights)

    def _widths(self, group: Group, precision: str) -> widths.Widths:
        known = self._decided.get(precision)
        if known is None or known[0] is not group.graph:
            known = group.graph, widths.decide(group.graph, NARROW_TYPES[precision])
            self._decided[precision] = known
        return known[1]

    @cached_property
    def _has_parser(self) -> bool:
        try:
            self.probe()
        except UnavailableError:
            return False
        return True

    def _reason(self, node: Node, group: Group) -> str | None:
        model = group.graph.model
        for spec in map(model.spec, (*group.inputs, *group.outputs)):
            if spec.opaque or 0 in spec.dims or spec.dtype not in runtime.DTYPES.values():
                return f"{spec.name!r} is {spec.describe()}, which it cannot keep on the GPU"
            if reason := profiles.refusal(spec):
                return reason
        if not self._has_parser:
            absent = (op for op in _operators(node.source) if op not in PUBLISHED)
            return next((f"{op} is not in its published operator list" for op in absent), None)
        constants = [name for name in dict.fromkeys(node.inputs) if name in model.constants]
        large = [n for n in constants if model.constants[n].nbytes > _LARGEST_TO_ASK_WITH]
        small = [name for name in constants if name not in large]
        alone = model.proto([node.source], [*group.inputs, *large], group.outputs, small)
        profiles.carry_sizes(alone)
        spelling.spell_out(alone)
        return runtime.refusal(alone.SerializeToString())

    def _engine(self, plan: runtime.StoredEngine, weights: list[np.ndarray]) -> bytes:
        """From the cache, or else built in the worker with all the timings known so far."""
        assert self.measurer is not None
        cache, contents = self.measurer.cache, hashlib.sha256(plan.to_blob())
        for array in weights:
            contents.update(np.ascontiguousarray(array).data)
        key = digest("tensorrt engine", self.conditions, contents.hexdigest())
        if (engine := cache.artifact(key)) is None:
            timings_key = digest("tensorrt timings", self.conditions)
            known = cache.artifact(timings_key) or b""
            engine, timings = self.measurer.worker.call(
                runtime.build, plan, weights, known, timeout=_BUILD_SECONDS
            )
            cache.store_artifact(timings_key, timings)
            if len(engine) < _LARGEST_CACHED:
                cache.store_artifact(key, engine)
        return engine


def _loses_nan(node: Node, arriving: Interval) -> bool:
    return arriving.nan and node.op in _PICKING


def _guarded(group: Group, variants: Iterable[Variant]) -> list[Variant]:
    """This is not left to the hard checks, which cannot judge a NaN that meets a max pool."""
    assumes = finite(group, lost_nan.doubtful(group, _loses_nan), _FLOATS)
    return [replace(variant, assumes=assumes) for variant in variants]


def _operators(node: onnx.NodeProto) -> Iterator[str]:
    yield f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from _operators(inner)
