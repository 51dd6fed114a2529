"""The programs for one way that a model's branches can go, and the calls that they take."""

import bisect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from collage.runtime.executor.table import Admission
from collage.runtime.format.archive import Branch
from collage.runtime.inputs import InputChecker
from collage.runtime.pool import ContextPool
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays


class Route:
    def __init__(self, branch: Branch) -> None:
        self.branch = branch
        self.specs = branch.program.inputs
        self.names = frozenset(spec.name for spec in self.specs)
        self.check = InputChecker(self.specs, branch.limits)
        self.switches = [work for work, _ in branch.others]
        self.pools: list[ContextPool] = []
        self.offers: list[Callable[[Any], Arrays | None]] = []

    def takes(self, inputs: Mapping[str, Any]) -> bool:
        for name, choice in self.branch.when.items():
            value = np.asarray(inputs.get(name, ()))
            if value.size != 1 or value.dtype.kind not in "biu" or not choice.takes(value.item()):
                return False
        return True

    def admission(self, number: int, defaults: Arrays) -> Admission:
        """The calls that one of its programs takes."""
        branch, edges = self.branch, [Admission.works.start, *self.switches, Admission.works.stop]
        tables = {name: limit.size for name, limit in branch.limits.items()}
        return Admission(
            branch.ranges, tables, defaults, branch.work, range(*edges[number : number + 2])
        )

    def number(self, sizes: Sizes) -> int:
        """Which of its programs serves these sizes."""
        work = self.branch.work.value(sizes) if self.switches else 0
        return bisect.bisect_right(self.switches, work)
