"""cuDNN: convolution, attention, pooling, softmax and batch normalization."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from collage.backends.api import ExternalKernel, Kernel, Match, Refusal, Variant
from collage.backends.cudnn import attention, convolution, layers
from collage.backends.cudnn.call import CudnnOperation
from collage.backends.shared import nvidia, precision
from collage.runtime.cuda import api as cuda_api
from collage.runtime.externals import cudnn_graph, cudnn_layers, cudnn_lengths
from collage.targets.base import Target

_PLANS = 3
_FAMILIES = (convolution, attention, layers)
_CALLS = {pattern.name: family.calls for family in _FAMILIES for pattern in family.PATTERNS}


class Cudnn(nvidia.NvidiaLibrary):
    name = "cudnn"
    patterns = tuple(pattern for family in _FAMILIES for pattern in family.PATTERNS)

    def probe(self) -> str:
        _, cudnn = cuda_api.require(cuda_api.gpu, cudnn_graph.library)
        return f"{cudnn.backend_version_string()} (frontend {cudnn.__version__})"

    def sources(self) -> Sequence[Path]:
        shared = (nvidia, precision, cudnn_graph, cudnn_layers, cudnn_lengths)
        return [Path(__file__).parent, *(Path(str(module.__file__)) for module in shared)]

    def offered(self, match: Match, target: Target, narrowest: str) -> list[Variant]:
        variants: list[Variant] = []
        refusal = Refusal()
        for call in _CALLS[match.pattern](match, narrowest):
            try:
                variants += self._planned(call, match)
            except Refusal as error:  # another layout or type may have a plan
                refusal = error
        if not variants:
            raise refusal
        return variants

    def lower(self, match: Match, variant: Variant, target: Target) -> Kernel:
        call: CudnnOperation = variant.settings
        parts = (call.arguments, call.runtime, nvidia.blob(call.description), call.weights)
        if call.narrow and call.masks:
            return precision.MaskedKernel(*parts, dtype=call.narrow, masks=call.masks)
        return ExternalKernel(*parts)

    def _planned(self, call: CudnnOperation, match: Match) -> Iterator[Variant]:
        if reason := precision.out_of_range(match.group.graph, call.rounded, call.narrow):
            raise Refusal(reason)
        if call.runtime != "cudnn_graph" or not self.measurer:
            yield Variant(call.name, call.layouts, call)
            return
        typical, *others = call.questions(match.group)
        for question in others:
            self.ask(cudnn_graph.survey, question, 1)
        for plan in self.ask(cudnn_graph.survey, typical, _PLANS):
            planned = replace(call, description=call.description | {"plan": plan})
            yield Variant(f"{call.name} {plan}", call.layouts, planned)
