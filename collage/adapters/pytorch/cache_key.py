"""The name of a part's module in the cache: a hash of all that decides what it computes."""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxscript
import torch

import collage
from collage.backends import registry
from collage.cache import digest
from collage.errors import UnavailableError
from collage.runtime import host
from collage.settings.options import Options


def of(
    graph: Any, tensors: Sequence[Any], fixed: Mapping[int, Any], options: Options
) -> tuple[str, bool]:
    """The key, and whether it would mean the same in another process."""
    named = options.backends or tuple(registry.plug_ins())
    added = [_identity(backend) for backend in named if backend not in registry.BUILT_IN]
    key = digest(
        _calls(graph),
        repr([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]),
        repr((fixed, torch.get_default_dtype())),
        options.key,
        [text for text, _ in added],
        [torch.__version__, onnxscript.__version__, collage.__version__, _own_code()],
        torch.cuda.get_device_name(0) if options.target == "cuda" else host.model_name(),
    )
    return key, all(lasting for _, lasting in added)


def _calls(graph: Any) -> list[str]:
    """Nodes go by their positions, since their names differ from trace to trace."""
    numbers = {node: f"%{number}" for number, node in enumerate(graph.graph.nodes)}
    calls = (node for node in numbers if node.op != "placeholder")
    return [repr((str(n.target), torch.fx.map_arg((n.args, n.kwargs), numbers.get))) for n in calls]


def _identity(backend: Any) -> tuple[str, bool]:
    """Another process could not tell whether an object, or code with no file, is the same."""
    if not isinstance(backend, str):
        return str(id(backend)), False
    try:
        loaded = registry.load(backend)
        version, files = loaded.probe(), loaded.sources()
    except UnavailableError:
        return f"no {backend}", True
    point = registry.plug_ins()[backend]
    return repr((point.value, point.dist and point.dist.version, version, _hash(files))), bool(
        files
    )


@functools.cache
def _own_code() -> str:
    """The version alone stays the same from one commit to the next."""
    return _hash([Path(collage.__file__).parent])


def _hash(paths: Iterable[Path]) -> str:
    inside = (sorted(path.rglob("*")) if path.is_dir() else [path] for path in paths)
    files = (f for each in inside for f in each if f.is_file() and "__pycache__" not in f.parts)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
