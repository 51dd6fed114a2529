"""Time the dynamic program on NASNet's own candidates, its cells repeated to any length.

python -m scripts.benchmarks.search
"""

import itertools
import random
import time

from collage.backends import registry
from collage.graph.layout import CHANNELS_LAST, PLAIN
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.frontend.importer import import_model
from collage.optimizer.frontend.job import prepare
from collage.optimizer.placement.search import dp
from collage.optimizer.placement.search.problem import Option, Problem
from collage.settings.options import Options
from collage.targets import target_class


def nasnet() -> Catalog:
    options = Options.parse(dry_run=True, target="cpu")
    job = prepare("workload:nasnet-a", options)
    lineup, graph = registry.choose(options), import_model(job.model, job.indices)
    catalog = Catalog(graph, lineup, target_class("cpu")(options), {})
    catalog.add_usual()
    return catalog


def chained(catalog: Catalog, copies: int) -> Problem:
    """Copies of the model, each reading the last one's output. Only the costs are made up."""
    graph, draw = catalog.graph, random.Random(0)
    size, (first,), (last,) = len(graph.nodes), graph.model.inputs, graph.model.outputs

    def tensor(copy: int, name: str) -> tuple[int, str]:
        return (copy - 1, last) if name == first else (copy, name)

    options = [
        Option(
            tuple(copy * size + index for index in c.group.indices),
            draw.uniform(0.5, 1.5)
            * len(c.group.indices) ** 0.9
            * (3 if len(c.group.indices) > 24 else 1),
            c.backend.name,
            *(
                tuple((tensor(copy, n), form) for n, form in ports)
                for ports in (c.inputs, c.outputs)
            ),
        )
        for copy in range(copies)
        for c in catalog.candidates
    ]
    producers = {
        (k, name): k * size + i for k in range(copies) for name, i in graph.producers.items()
    }
    return Problem(
        copies * size,
        options,
        producers,
        given={(-1, last): PLAIN},
        wanted={(copies - 1, last): PLAIN},
        conversions={
            (name, before, after): draw.uniform(0.2, 1)
            for name in ((-1, last), *producers)
            for before, after in itertools.permutations((PLAIN, CHANNELS_LAST))
        },
        switching={"onnxruntime": 1.0, "openvino": 1.0},
    )


def main() -> None:
    catalog = nasnet()
    copies = -(-2000 // len(catalog.graph.nodes))
    for count in (copies, 10 * copies):
        problem = chained(catalog, count)
        start = time.perf_counter()
        solution = dp.solve(problem)
        seconds = time.perf_counter() - start
        kind = "exact" if solution.exact else "best states kept"
        print(f"{problem.size} nodes, {len(problem.options)} candidates: {seconds:.2f} s, {kind}")


if __name__ == "__main__":
    main()
