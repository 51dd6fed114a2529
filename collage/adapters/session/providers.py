"""Which devices a session asks for, by its execution providers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Self

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

_TARGETS = {CPU: "cpu", CUDA: "cuda", "TensorrtExecutionProvider": "cuda"}
_IDLE = ("AzureExecutionProvider",)
"""They take no operator of ONNX's."""
_HONOURED = ("device_id", "user_compute_stream", "has_user_compute_stream")
_HARMLESS = (
    *("use_arena", "arena_extend_strategy", "gpu_mem_limit", "do_copy_in_default_stream"),
    *("cudnn_conv*", "enable_cuda_graph", "prefer_nhwc", "tunable_op_*", "use_tf32"),
    *("trt_*_cache_*", "trt_max_workspace_size", "trt_profile_*_shapes", "trt_fp16_enable"),
    *("trt_builder_optimization_level", "trt_cuda_graph_enable"),
)
"""Options that are about memory or speed, or that only allow more rounding."""


@dataclass(frozen=True)
class Provider:
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def usual(cls, target: str) -> Self:
        return cls(CPU if target == "cpu" else CUDA)

    def on(self, index: int) -> Self:
        """On that GPU, unless it is the first, which is the default."""
        return replace(self, options={**self.options, "device_id": index}) if index != 0 else self

    @property
    def target(self) -> str | None:
        """That of the modules that can stand in for it."""
        return _TARGETS.get(self.name)

    @property
    def index(self) -> Any:
        """As it was given, unless that was as text. Loading a module checks it."""
        given = self.options.get("device_id", 0)
        return int(given) if isinstance(given, str) and given.isdecimal() else given

    @property
    def stream(self) -> int | None:
        return int(self.options.get("user_compute_stream", 0)) or None

    @property
    def doubts(self) -> set[str]:
        """Its options that a module would neither honour nor be sure to do without."""
        known = (*_HONOURED, *_HARMLESS)
        unknown = (key for key in self.options if not any(fnmatchcase(key, k) for k in known))
        return {f"the provider option {key!r}" for key in unknown}


def asked(providers: Sequence[Any] | None, options: Sequence[Any] | None) -> list[Provider]:
    """In the order of preference. With none named, that is the CPU."""
    found = [Provider(*p) if isinstance(p, tuple) else Provider(p) for p in providers or ()]
    for at, own in enumerate((options or ())[: len(found)]):
        found[at] = replace(found[at], options=own)
    # A GPU's index means nothing to the CPU's provider, though libraries give it to all.
    found = [
        Provider(CPU, {k: v for k, v in p.options.items() if k not in _HONOURED})
        if p.name == CPU
        else p
        for p in found
    ]
    return [each for each in found if each.name not in _IDLE] or [Provider(CPU)]
