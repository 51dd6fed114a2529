"""What a rewrite rule is. Each file of this folder that defines one is found by being here."""

import enum
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import ClassVar

import onnx

from collage.graph.model import Model
from collage.graph.operators import Trait, has, operator
from collage.graph.site import Rewrite
from collage.graph.sizes import Undecided

Step = Callable[[onnx.NodeProto], list[onnx.NodeProto] | None]
"""Gives any new nodes, if it has dealt with this one."""


class Stage(enum.Enum):
    """When a rule is tried. Those of one stage go in the order of their names."""

    OPEN = enum.auto()  # before the node's outputs have types
    SPELL = enum.auto()  # likewise, but only with sizes, so the reference runs the file's operators
    FOLD = enum.auto()  # as soon as they have types
    FUSE = enum.auto()  # from here on, the whole graph has types
    MERGE = enum.auto()


class Rule:
    """One is made for each pass over a model, so it may keep what it has seen."""

    stage: ClassVar[Stage]
    pattern: ClassVar[str | Trait]
    """The operators that it starts from, with spaces between, or traits that those have."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def matches(self, node: onnx.NodeProto) -> bool:
        if isinstance(self.pattern, Trait):
            return has(node, self.pattern)
        return operator(node) in self.pattern.split()

    def rewrite(self, r: Rewrite) -> None:
        """Edit the model at a node that matches, unless `r.require` says why not."""
        raise NotImplementedError

    def apply(self) -> None:
        """To the whole model. A rule that starts from no one node overrides this."""
        sweep(self.model, self.model.nodes, [self.attempt])

    def attempt(self, node: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        if not self.matches(node):
            return None
        try:
            self.rewrite(r := Rewrite(node, self.model))
        except (NotImplementedError, Undecided):
            return None
        return r.nodes


def sweep(model: Model, nodes: Iterable[onnx.NodeProto], steps: Sequence[Step]) -> None:
    """Take each node through the steps, until one deals with it. What replaces it comes next."""
    due = list(nodes)[::-1]
    while due:
        node = due.pop()
        for step in steps if node in model else ():
            if (made := step(node)) is not None:
                due += made[::-1]
                break


@functools.cache
def rules(stage: Stage) -> dict[str, type[Rule]]:
    """By name, which is that of its file, with hyphens."""
    found = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = importlib.import_module(f"{__package__}.{file.name}")
        for each in vars(module).values():
            if isinstance(each, type) and each.__module__ == module.__name__:
                if issubclass(each, Rule) and getattr(each, "stage", None) is stage:
                    found[file.name.replace("_", "-")] = each
    return found
