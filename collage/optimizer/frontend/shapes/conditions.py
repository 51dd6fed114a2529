"""What a model's nodes require of sizes that vary."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from collage.graph.model import Model
from collage.graph.operators import record
from collage.graph.site import UNKNOWN, Site
from collage.graph.sizes import Size, Symbol, over, symbols_in


@dataclass(frozen=True)
class Condition:
    test: Callable[[np.ndarray, np.ndarray], np.ndarray]
    sides: tuple[Size, Size]
    node: onnx.NodeProto = field(compare=False)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in(self.sides)

    @property
    def relates(self) -> bool:
        """Whether it ties different dimensions to each other, and so rules out no size of one."""
        one, other = (symbols_in([side]) for side in self.sides)
        return self.test is np.equal and len(self.symbols) > 1 and one != other

    def holds(self, values: Mapping[Symbol, np.ndarray]) -> np.ndarray:
        return self.test(*(over(side, values) for side in self.sides))


def conditions(model: Model) -> list[Condition]:
    """Those on the inputs' sizes that do not plainly hold, in the order of the nodes."""
    found = []
    for node in model.nodes:
        if (requires := record(node).requires) and model.mentions(node.input):
            with contextlib.suppress(*UNKNOWN):
                for test, one, other in requires(Site(node, model)):
                    found.append(Condition(test, (one, other), node))
    open_ones = (c for c in dict.fromkeys(found) if c.symbols and c.sides[0] != c.sides[1])
    return [c for c in open_ones if all(symbol.given for symbol in c.symbols)]
