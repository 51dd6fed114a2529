"""What a rewrite rule is. Each file of this folder that defines one is found by being here."""

import enum
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

import onnx

from collage.graph.model import Model
from collage.graph.operators import Trait, has, operator
from collage.graph.site import Rewrite
from collage.graph.sizes import Undecided
from collage.runtime.spec import Arrays
from collage.settings.options import Options

PIECES = "pieces"
"""The rewrite that edits no graph: the module runs a large batch a few rows at a time."""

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
        self.model, self.applied = model, False
        self.refusals: list[str] = []
        """Why it has left each node that it matched."""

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
        except (NotImplementedError, Undecided) as reason:
            doubt = "it needs to know " * isinstance(reason, Undecided)
            self.refusals.append(f"at {node.name!r}, {doubt}{reason}")
            return None
        self.applied = True
        return r.nodes


class RacedRule(Rule):
    """Offers a second graph, which is used if it is right, and faster on the user's calls.

    It edits a copy of the cleaned model, with its sizes. The nodes that it adds get types and are
    cleaned afterwards. One that overrides `apply` sets `applied`, or raises with its reason.
    """

    worth: ClassVar[float] = 1.02
    """The least speed-up for which it is used."""

    def __init__(self, model: Model, options: Options) -> None:
        super().__init__(model)
        self.options = options

    def apply(self) -> None:
        for node in list(self.model.nodes):  # and not the new ones, which have no types yet
            if node in self.model:
                self.attempt(node)

    def mended(self, call: Arrays) -> Iterable[Arrays]:
        """Calls of the same sizes to measure on, in case a guard of its own refuses this one."""
        return ()


class NoMatch(NotImplementedError):
    """The model does not have a rule's pattern."""


def sweep(model: Model, nodes: Iterable[onnx.NodeProto], steps: Sequence[Step]) -> None:
    """Take each node through the steps, until one deals with it. What replaces it comes next."""
    due = list(nodes)[::-1]
    while due:
        node = due.pop()
        for step in steps if node in model else ():
            if (made := step(node)) is not None:
                due += made[::-1]
                break


def rules(stage: Stage) -> list[type[Rule]]:
    return [rule for rule in _by_name().values() if getattr(rule, "stage", None) is stage]


def raced_rules() -> dict[str, type[RacedRule]]:
    return {name: rule for name, rule in _by_name().items() if issubclass(rule, RacedRule)}


@functools.cache
def _by_name() -> dict[str, type[Rule]]:
    """A rule's name is that of its file, with hyphens."""
    found: dict[str, type[Rule]] = {}
    for file in pkgutil.iter_modules(importlib.import_module(__package__).__path__):
        module = importlib.import_module(f"{__package__}.{file.name}")
        for each in vars(module).values():
            if isinstance(each, type) and each.__module__ == module.__name__ != __name__:
                found |= {file.name.replace("_", "-"): each} if issubclass(each, Rule) else {}
    return dict(sorted(found.items()))
