"""One call into cuDNN, as its run-time side wants it described."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from collage.backends.api import Argument, Refusal
from collage.backends.shared import nvidia
from collage.backends.shared.precision import packed
from collage.graph import layout
from collage.graph.form import Form
from collage.graph.graph import Expr, shape_of
from collage.graph.group import Group
from collage.runtime.cuda import plans as cuda_plans
from collage.runtime.externals import cudnn_lengths
from collage.runtime.packing import Weight

FORMS = (layout.CHANNELS_LAST, layout.PLAIN)
Tensor = dict[str, list[int]]


@dataclass
class CudnnOperation:
    name: str
    runtime: str
    description: dict[str, Any]
    narrow: str | None = None
    """The 16-bit type that its fp32 values and weights are held in."""
    arguments: list[Argument] = field(default_factory=list)
    weights: tuple[str, ...] = ()
    layouts: dict[str, str] = field(default_factory=dict)
    masks: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def graph(
        cls, name: str, kind: str, dtype: str, narrow: str | None, precision: str
    ) -> "CudnnOperation":
        description = {
            "kind": kind,
            "dtype": narrow or dtype,
            "tf32": precision != "fp32" or dtype != "float32",
            "plan": None,
            "afterwards": {"add": [], "relu": False},
            "tensors": {},
            "arguments": [],
            "constants": {},
        }
        return cls(name, "cudnn_graph", description, narrow)

    def give(self, role: str, argument: Argument | None, tensor: Tensor) -> None:
        """Add an operand to a graph. None is zeros."""
        self.description["tensors"][role] = tensor
        if argument is None:
            self.description["constants"][role] = None
        elif isinstance(argument, Weight) and role == "mask":
            self.description["constants"][role] = asdict(argument)
            self.weights += (argument.source,)
        else:
            self.description["arguments"].append(role)
            self.arguments.append(
                packed(argument, self.narrow) if isinstance(argument, Weight) else argument
            )

    def operand(self, group: Group, value: Expr, form: str) -> tuple[Argument, Tensor]:
        argument, shape = group.argument(value), shape_of(value)
        if argument is None:
            raise Refusal("an operand is a single number, or is made inside the group")
        if isinstance(argument, Weight):
            return argument.transpose(*layout.axes(form, len(shape))), image(shape, form)
        return argument, self.value(group, argument, form)

    def value(self, group: Group, name: str, form: str) -> Tensor:
        """One of the model's values, in `form` if it can have that."""
        shape, order = group.graph.specs[name].dims, group.graph.layout(name, form)
        self.layouts[name] = Form(order, self.narrow)
        return image(shape, order if layout.differ(shape) else form)

    def questions(self, group: Group) -> list[dict[str, Any]]:
        """The graphs that cuDNN must be able to plan, the most typical first.

        Attention at the least sizes may have one query, which is a case of its own to cuDNN.
        """
        # The constants' recipes name weights, and equal graphs are to be planned only once.
        stored = cuda_plans.read(nvidia.blob(self.description | {"constants": {}}))
        planned = cudnn_lengths.with_capacities(stored)
        typical, least = (nvidia.at(planned, group, typical) for typical in (True, False))
        return [typical] if planned is stored or least == typical else [typical, least]

    @property
    def rounded(self) -> list[Argument]:
        """The values and weights that it takes in its 16-bit type, other than masks."""
        weights = (x for x in self.arguments if isinstance(x, Weight) and x.dtype != "float32")
        return [*self.layouts, *weights] if self.narrow else []


def typed_forms(narrow: str | None) -> list[tuple[str, str | None]]:
    """Each layout and type to try. Tensor cores want their 16-bit operands channels-last."""
    narrow_forms = [(layout.CHANNELS_LAST, narrow)] if narrow else []
    return [*narrow_forms, *((form, None) for form in FORMS)]


def image(shape: Sequence[int], form: str) -> Tensor:
    """cuDNN wants two or three spatial axes, so missing ones are added after the channels."""
    dims = [*shape[:2], *[1] * (4 - len(shape)), *shape[2:]]
    return {"dim": dims, "stride": list(layout.strides(dims, form))}


def spatial(values: Sequence[Any], fill: int) -> list[int]:
    """A setting for each spatial axis of an `image`."""
    return [fill] * (2 - len(values)) + [int(value) for value in values]
