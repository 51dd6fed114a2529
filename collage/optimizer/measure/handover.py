"""What it costs to pass the cores from the kernels' thread pool to an engine's, and back."""

from pathlib import Path

import numpy as np
import onnx

from collage.backends.registry import UNTUNED, Lineup
from collage.cache import Cache, Cost, digest
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.frontend.importer import import_model
from collage.optimizer.frontend.job import prepare
from collage.optimizer.lower.build import Builder, BuildError
from collage.optimizer.lower.steps import Lowering
from collage.optimizer.measure.isolation import TrialRunner, timeout
from collage.runtime.compare import Tolerance
from collage.runtime.jobs import Trial
from collage.settings.options import Options
from collage.targets.base import Target
from collage.workers.process import WorkerError

# Each node is just large enough that its backend uses every thread.
_PROBE = """
    <ir_version: 8, opset_import: ["": 17]>
    probe (float[192,192] x) => (float[192,192] y) { a = Relu(x)  b = MatMul(a, a)  y = Relu(b) }
"""


class Handovers:
    def __init__(
        self, lineup: Lineup, target: Target, cache: Cache, runner: TrialRunner, folder: Path
    ) -> None:
        self._lineup, self._target, self._cache = lineup, target, cache
        self._runner, self._folder = runner, folder

    def ms(self, engine: str) -> float:
        """Milliseconds by which a kernel, the engine and a kernel in a row exceed their sum."""
        target = self._target
        if target.asynchronous:
            return 0.0  # engines and kernels enqueue on one stream, so nothing changes hands
        version = self._lineup.versions[engine]
        key = digest("handover", engine, version, target.device, target.threads)
        if (stored := self._cache.cost(key, "")) and stored.ms is not None:
            return stored.ms
        if (ms := self._measure(engine)) is None:
            return 0.0  # the whole-module race still sees the real cost
        self._cache.store_cost(key, Cost(ms))
        return ms

    def _measure(self, engine: str) -> float | None:
        job = prepare(onnx.parser.parse_model(_PROBE), Options())
        graph = import_model(job.model, job.indices)
        catalog = Catalog(graph, self._lineup, self._target, {})
        chain = []
        for index, name in enumerate((UNTUNED, engine, UNTUNED)):
            offers = catalog.offers[name]
            chain += [offers.candidates(match)[0] for match in offers.exactly((index,))[:1]]
        if len(chain) < len(graph.nodes):
            return None
        builder = Builder(Lowering(graph, self._lineup, self._target), self._cache, self._folder)
        try:
            parts = [builder.link([c], c.inputs, c.outputs) for c in chain]
            programs = [builder.model(chain), *parts]
        except BuildError:
            return None
        value = np.abs(job.points[0]["x"])
        trials = [Trial(p, {}, {p.inputs[0].name: value}, {}, Tolerance(0.0)) for p in programs]
        times = self._runner.call(self._runner.bench.steady, trials, timeout=timeout(trials))
        return None if isinstance(times, WorkerError) else max(0.0, times[0] - sum(times[1:]))
