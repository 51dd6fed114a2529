"""A run of operators that Collage takes, as a `torch.nn.Module`."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch

from collage.adapters.pytorch import building, forks, weights
from collage.adapters.pytorch.behaviour import Unplaceable
from collage.api.module import Module

_MODULES_KEPT = 8
_CHANGES_BEFORE_INPUT = 2


class Part(torch.nn.Module):
    """Weights are packed into a module, which is used only while they have the same contents.

    One that keeps changing, as in training, becomes an input instead.
    """

    def __init__(
        self, graph: Any, fixed: Set[int], keywords: Mapping[str, Any], warn: Callable[[str], None]
    ) -> None:
        super().__init__()
        self.inner, self._fixed, self._keywords, self._warn = graph, sorted(fixed), keywords, warn
        (result,) = graph.graph.output_node().args
        self._single = not isinstance(result, list | tuple)
        made = [node.meta["val"] for node in ([result] if self._single else result)]
        self._strides = [None if value.is_contiguous() else value.stride() for value in made]
        self._built: OrderedDict[object, Module | None] = OrderedDict()
        self._seen: dict[int, tuple[int, object]] = {}
        self._changes: Counter[int] = Counter()
        self._lock, self._refused = forks.Lock(), not made

    def forward(self, *tensors: Any) -> Any:
        if self._refused or (module := self._module(tensors)) is None:
            return self.inner(*tensors)
        results = tuple(map(_with_strides, building.call(module, tensors), self._strides))
        return results[0] if self._single else results

    def _module(self, tensors: Sequence[Any]) -> Module | None:
        with self._lock.held:
            contents = {index: weights.contents(tensors[index]) for index in self._fixed}
            key = tuple(contents.values())
            if key not in self._built:
                contents = self._without_restless(tensors, contents)
                key = tuple(contents.values())
            if key not in self._built:
                try:
                    built = building.module(self.inner, tensors, contents, self._keywords)
                except Unplaceable as reason:
                    self._refused, built = True, None
                    self._warn(str(reason))
                self._built[key] = built
                if len(self._built) > _MODULES_KEPT:
                    self._built.popitem(last=False)
            self._built.move_to_end(key)
            return self._built[key]

    def _without_restless(self, tensors: Sequence[Any], contents: dict[int, Any]) -> dict[int, Any]:
        """Dynamo runs one graph for all models of a class, so another tensor is not a change.

        But once more models take turns than modules are kept, all that differs is an input.
        """
        crowded = len(self._built) >= _MODULES_KEPT
        for index, now in contents.items():
            identity, before = self._seen.get(index, (None, now))
            self._changes[index] += before != now and (crowded or identity == id(tensors[index]))
            self._seen[index] = id(tensors[index]), now
        kept = [index for index in self._fixed if self._changes[index] < _CHANGES_BEFORE_INPUT]
        if kept != self._fixed:
            self._fixed = kept
            self._built.clear()
        return {index: contents[index] for index in kept}


def _with_strides(tensor: Any, strides: tuple[int, ...] | None) -> Any:
    """What follows was traced for PyTorch's own strides, and may take a view that needs them."""
    if strides is None or 0 in strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
