"""What the backends on NVIDIA's libraries have in common."""

import json
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from collage.backends.api import (
    Argument,
    Backend,
    Calibration,
    CatalogView,
    Match,
    MeasurerView,
    Refusal,
    Variant,
)
from collage.backends.shared import precision
from collage.cache import digest
from collage.graph import layout, sizes
from collage.graph.graph import Expr, Var, dtype_of, op_name, permutation, shape_of
from collage.graph.group import Group
from collage.runtime.cuda import plans as cuda_plans
from collage.settings.options import Options
from collage.targets.base import Target
from collage.workers.process import MachineError, WorkerError

_ASK_SECONDS = 300.0


class NvidiaBackend(Backend):
    """It puts its questions to the library in the worker, where a crash costs one candidate."""

    targets = ("cuda",)
    symbolic = True
    measurer: MeasurerView | None = None
    """None in a dry run, and when building for a GPU that is elsewhere."""

    def prepare(self, catalog: CatalogView, measurer: MeasurerView, options: Options) -> None:
        self.measurer = measurer
        self.conditions = digest(catalog.target.device, catalog.version(self.name))

    def ask(self, job: Callable[..., Any], *question: Any) -> Any:
        """A job's answer, which the cache keeps. A text is the reason for a `Refusal`."""
        assert self.measurer is not None
        key = digest("answer", self.name, job.__name__, self.conditions, question)
        if (stored := self.measurer.cache.artifact(key)) is not None:
            return json.loads(stored)
        try:
            answer = self.measurer.worker.call(job, *question, timeout=_ASK_SECONDS)
        except MachineError:
            raise
        except WorkerError as error:
            raise Refusal(f"planning {error}") from None
        if isinstance(answer, str):  # not kept, since a full GPU can be the cause
            raise Refusal(answer)
        self.measurer.cache.store_artifact(key, json.dumps(answer).encode())
        return answer


class NvidiaLibrary(NvidiaBackend):
    """A library of operators, whose narrow variants serve `--precision` and a budget alike."""

    @abstractmethod
    def offered(self, match: Match, target: Target, narrowest: str) -> list[Variant]:
        """The ways to run a match at this precision or a wider one. May raise `Refusal`."""

    def variants(self, match: Match, target: Target) -> list[Variant]:
        return self.offered(match, target, target.precision)

    def narrow_variants(
        self, match: Match, target: Target, calibration: Calibration
    ) -> list[Variant]:
        return precision.budgeted(lambda name: self.offered(match, target, name), calibration)


def blob(description: dict[str, Any]) -> bytes:
    """As `cuda_plans.read` takes it."""
    return json.dumps(description, default=lambda size: asdict(size.stored())).encode()


def typical(description: dict[str, Any], group: Group) -> dict[str, Any]:
    """At the most typical sizes, which are those that a library is asked about."""
    return at(cuda_plans.read(blob(description)), group, typical=True)


def at(description: dict[str, Any], group: Group, typical: bool) -> dict[str, Any]:
    """One that has been read, at the most typical sizes or else at the least."""
    point = {s.name: max(s.points[0] if typical else s.low, 1) for s in group.symbols}
    return dict(cuda_plans.filled(description, lambda size: size.value(point)))


@dataclass(frozen=True)
class Strided:
    """A Relax value as a view of an argument's memory, times a number."""

    argument: Argument
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    scale: float = 1.0

    def permute(self, axes: Sequence[int]) -> "Strided":
        shape, strides = (tuple(row[axis] for axis in axes) for row in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    @property
    def contiguous(self) -> bool:
        packed = layout.strides(self.shape, layout.PLAIN)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, packed, strict=True)
        )


def strided(group: Group, value: Expr) -> Strided:
    """Follow transposes, reshapes and scalings back to one of the group's plain arguments."""
    shape = shape_of(value)
    if (argument := group.argument(value)) is not None:
        return Strided(argument, shape, layout.strides(shape, layout.PLAIN))
    call: Expr = group.bindings.get(value, value)
    if op_name(call) == "relax.permute_dims":
        return strided(group, call.args[0]).permute(permutation(call))
    if op_name(call) == "relax.reshape" and (inner := strided(group, call.args[0])).contiguous:
        return replace(inner, shape=shape, strides=layout.strides(shape, layout.PLAIN))
    if op_name(call) in ("relax.multiply", "relax.divide"):
        operand, factor = sorted(call.args, key=lambda arg: group.literal(arg) is not None)
        inner = strided(group, operand)
        return replace(inner, scale=inner.scale * scaling(group, op_name(call), factor))
    raise Refusal("an operand is not a strided view of a tensor")


def scaling(group: Group, operator: str, factor: Expr) -> float:
    """What multiplying or dividing by a literal multiplies by."""
    value = number(group, factor)
    if not value or not math.isfinite(value):
        raise Refusal(f"it scales by {value}")
    return 1 / value if operator == "relax.divide" else value


def number(group: Group, value: Expr) -> float:
    array = group.literal(value)
    if array is None or array.size != 1:
        raise Refusal("a setting is not one fixed number")
    return float(array.item())


def followers(group: Group, anchor: Var) -> list[tuple[Expr, Expr]]:
    """The chain of calls that starts at `anchor`'s result, each with its other operand or None."""
    chain, current = [], anchor
    for variable, call in group.bindings.items():
        if any(current.same_as(operand) for operand in call.args):
            others = [operand for operand in call.args if not current.same_as(operand)]
            chain.append((call, others[0] if others else None))
            current = variable
    return chain


def float_type(match: Match, anchor: str) -> str:
    """The type of an anchor's operands, if the libraries take it."""
    call = match[anchor]
    if (dtype := dtype_of(call.args[0])) not in ("float32", "float16"):
        raise Refusal(f"it takes float32 and float16, not {dtype}")
    operand, result = shape_of(call.args[0]), shape_of(call)
    if 0 in (*operand, *result):
        raise Refusal("a tensor is empty")
    for size in operand:  # where the result is empty too, the call is left out
        if size not in result and not sizes.surely(1, size):
            raise Refusal(f"the libraries take no empty operand, and {size} may be 0")
    return dtype
