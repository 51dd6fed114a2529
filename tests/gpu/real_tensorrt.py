"""Jobs that put Collage's regions through TensorRT-RTX, which is NVIDIA's real parser and builder.

They change Collage's TensorRT backend for good, and the library may crash: run them in a worker.
"""

import functools

import tensorrt_rtx_bindings as rtx

from collage.backends.tensorrt import TensorRt
from collage.errors import CollageError
from collage.runtime.externals import tensorrt as runtime
from scripts.gpu.modules import workshop


class _Builder(rtx.Builder):
    """With no GPU it must be told an architecture, and it has none for an H100."""

    def create_builder_config(self):
        config = super().create_builder_config()
        config.num_compute_capabilities = 1
        config.set_compute_capability(rtx.ComputeCapability.SM89, 0)
        return config


@functools.cache
def _install():
    rtx.Builder, runtime.library, TensorRt._has_parser = _Builder, lambda: rtx, True


def refusal(model):
    _install()
    return runtime.refusal(model.SerializeToString())


def _build(candidate, shop):
    kernel = candidate.backend.lower(candidate.match, candidate.variant, shop.target)
    plan = runtime.StoredEngine.from_blob(kernel.blob)
    assert runtime.build(plan, [shop.graph.constants[name] for name in kernel.weights])[0]


def build_regions(model, settings, variants=None):
    """The nodes that the parser refuses, the regions that do not build, and each one that does."""
    _install()
    failures, built = [], []
    with workshop(model, ["tensorrt"], **settings) as shop:
        offers, nodes = shop.catalog.offers["tensorrt"], set(range(len(shop.graph.nodes)))
        matches = [*offers.cover(nodes), *offers.segments(nodes, [])]
        for match in {match.group.indices: match for match in matches}.values():
            for candidate in offers.candidates(match):
                if variants is None or candidate.variant.name in variants:
                    try:
                        _build(candidate, shop)
                        built.append(candidate.variant.name)
                    except CollageError as error:
                        place = f"{match.group.nodes[0].name} {candidate.variant.name}"
                        failures.append(f"{place}: {error}")
        refused = {
            m.group.nodes[0].op: why for m, why in offers.refusals.items() if "parser" in why
        }
    return refused, failures, built
