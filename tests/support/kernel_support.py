"""Running every variant that `tvm-tiled` offers, whichever of them timing would pick."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from models import expected
from tvm import tirx

from collage.backends import registry
from collage.backends.shared.numbers import bits_as, cast, lanes_of
from collage.backends.tiled.codegen.writer import shuffle
from collage.backends.tiled.formats import instructions
from collage.cache import Cache
from collage.graph import layout, sizes
from collage.graph.form import Form, arranged, as_stored
from collage.optimizer.accuracy.calibration import Calibrator
from collage.optimizer.accuracy.emulation import emulated
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.frontend.importer import import_model
from collage.optimizer.frontend.job import prepare
from collage.optimizer.lower.build import Builder
from collage.optimizer.lower.steps import Lowering
from collage.runtime import host
from collage.runtime.loading import instantiate
from collage.settings.options import Options
from collage.targets.cpu.target import CpuTarget

AVX512 = ("avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")


def offered(model, on=None, extensions=None, backend="tvm-tiled", **options):
    """The catalog, and its candidates that are that backend's."""
    options = Options.parse(backends=backend, target="cpu", threads=1, **options)
    job, target = prepare(model, options), CpuTarget(options, on)
    if extensions is not None:
        target.extensions = frozenset(extensions)
    catalog = Catalog(import_model(job.model, job.indices), registry.choose(options), target, {})
    catalog.add_usual()
    return catalog, [c for c in catalog.candidates if c.backend.name == backend]


def narrow_offered(model, calls, formats, **options):
    """The catalog, and the candidates that round, calibrated on these calls."""
    catalog, _ = offered(model, **options)
    reference = OnnxRuntimeReference(catalog.graph.model, 1)
    catalog.add_narrow(Calibrator(catalog.graph, reference, calls, formats))
    return catalog, [c for c in catalog.candidates if c.variant.narrow]


def results(model, calls, keep=lambda candidate: True, **options):
    """For each variant, call and output: the candidate, what it gave, and ONNX Runtime's value."""
    catalog, candidates = offered(model, **options)
    for candidate, name, got, values in run(model, calls, catalog, filter(keep, candidates)):
        yield candidate, got, values[name]


def narrow_results(model, calls, formats, keep=lambda candidate: True, **options):
    """As `results`, with what exact arithmetic on the rounded operands gives before the last."""
    catalog, candidates = narrow_offered(model, calls, formats, **options)
    for candidate, name, got, values in run(model, calls, catalog, filter(keep, candidates)):
        group, narrow = candidate.group, candidate.variant.narrow
        inputs = {each: values[each] for each in group.inputs}
        rounded = emulated(group, narrow, inputs, sizes.measure(group.symbols, values), 1)
        yield candidate, got, rounded[name], values[name]


def run(model, calls, catalog, candidates):
    """For each candidate, call and output: those, what it gave, and all the reference's values."""
    candidates, graph = list(candidates), catalog.graph
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:]
    exposed.graph.output.extend(
        onnx.ValueInfoProto(name=name) for node in model.graph.node for name in node.output
    )
    if any(graph.specs[name].dtype in ("int8", "uint8") for name in graph.specs):
        reference = OnnxRuntimeReference(graph.model, 1)  # the engine as it comes may saturate
        references = list(reference.each(calls, list(graph.specs)))
    else:
        references = [call | expected(exposed, call) for call in calls]
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Cache(Path(folder, "cache"))) as cache,
    ):
        builder = Builder(Lowering(graph, catalog.lineup, catalog.target), cache, Path(folder))
        for candidate in candidates:
            program = builder.link([candidate], candidate.inputs, candidate.outputs, candidates)
            weights = {name: graph.weight(name) for name in program.sources}
            instance = instantiate(program, weights, "cpu", 1)
            for values in references:
                inputs = {n: as_stored(arranged(values[n], f), f) for n, f in candidate.inputs}
                got = instance.run(inputs, sizes.measure(candidate.group.symbols, values))
                for name, form in candidate.outputs:
                    yield candidate, name, _plain(got[name], Form(form)), values


def one_of_each():
    """A `keep` for the first variant of each group in each way of rounding."""
    seen = {}
    return lambda c: seen.setdefault((c.group, c.variant.narrow), c) is c


def emulate_extensions(monkeypatch):
    """Kernels are written as for a CPU with dot products, and those are then plain arithmetic.

    Each follows its instruction's description in the manual.
    """
    intrinsic, extended = tirx.call_llvm_pure_intrin, CpuTarget._extended
    signs = {"vpdpbusd": ("uint8", 4), "vpdpwssd": ("int16", 2), "sdot": ("int8", 4)}

    def dot(dtype, name, *operands):
        kind = next((signs[word] for word in name.split(".") if word in signs), None)
        if kind is None:
            return intrinsic(dtype, name, *operands)
        (sums, left, right), (signed, run) = operands, kind
        products = cast("int32", bits_as(signed, left)) * cast("int32", right)
        parts = (shuffle([products], range(at, lanes_of(products), run)) for at in range(run))
        return sum(parts, sums)

    def bfloat16(dtype, name, sums, left, right):
        return instructions.two_multiply_adds(sums, left, right)

    monkeypatch.setattr(tirx, "call_llvm_pure_intrin", dot)
    monkeypatch.setattr(tirx, "call_pure_extern", bfloat16)
    monkeypatch.setattr(CpuTarget, "_extended", lambda self, names: extended(self, ()))


def _plain(array, form):
    if form.dtype == "bfloat16":
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.transpose(np.argsort(layout.axes(form.layout, array.ndim)).tolist())


def disassembled(code, folder):
    (folder / "kernel.o").write_bytes(code)
    return subprocess.check_output(["objdump", "-d", folder / "kernel.o"], text=True)


def processor(*flags, machine="x86_64"):
    """One that need not be this machine's: it has x86-64-v3, and these."""
    v3 = "sse2 cx16 popcnt ssse3 sse4_1 sse4_2 abm avx avx2 bmi1 bmi2 f16c fma movbe"
    return host.Processor("made up", machine, frozenset([*v3.split(), *flags]), 1, 1 << 20, 1 << 24)


def label(candidate):
    nodes = [node.name for node in candidate.group.nodes]
    return f"{nodes} {candidate.variant.name} {candidate.layouts}"


def assert_right(found, tolerance=1e-5):
    """NaN and infinities are in the same places. Gives the names of the nodes that were run."""
    nodes = set()
    for candidate, got, want in found:
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), label(candidate)
        np.testing.assert_allclose(
            got, want, rtol=0, atol=tolerance * scale, err_msg=label(candidate)
        )
        nodes |= {node.name for node in candidate.group.nodes}
    return nodes
