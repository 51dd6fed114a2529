"""A frame for one node of an operator that has no Relax form, whatever its types."""

from collections.abc import Callable, Collection
from dataclasses import replace

from tvm import tirx

from collage.backends.api import Argument, Refusal, Variant
from collage.backends.shared.numbers import Expr, cast
from collage.backends.tiled.codegen.frame import Frame, KernelWriter
from collage.backends.tiled.codegen.writer import Pointer
from collage.graph import layout
from collage.graph.group import Group
from collage.graph.site import Site
from collage.graph.sizes import Size


class NodeFrame(Frame):
    def __init__(self, group: Group, dtypes: Collection[str]) -> None:
        """`dtypes` are those that it takes as its first input."""
        graph, node = group.graph, group.nodes[0]
        self.site, values = Site(node.source, graph.model), (*group.inputs, *group.outputs)
        if any(graph.specs[name].opaque for name in values):
            raise Refusal("its shapes are not known")
        if self.site.dtype() not in dtypes:
            raise Refusal(f"it does not work on {self.site.dtype()}")
        if self.site.input(0) in graph.model.sized:
            raise Refusal("it reads only sizes")
        super().__init__(group, integers=values)
        self.arguments = [graph.argument(n) for n in node.source.input if n in node.inputs]

    def argument(self, at: int) -> Argument:
        return self.group.graph.argument(self.site.input(at))

    def number(self, k: KernelWriter, at: int, dtype: str, default: float = 0) -> Expr:
        """The value of an input that has one element, or none."""
        if not (name := self.site.input(at)) or 0 in self.site.shape(at):
            return tirx.const(default, dtype)
        if (sized := self.site.model.sized.get(name)) is not None:
            return cast(dtype, sized.flat[0].expression())
        return k.let(cast(dtype, k[self.argument(at)].raw()))

    def output_at(self, k: KernelWriter, at: int) -> Pointer | None:
        """None for one that nothing reads."""
        names = [name for name in self.site.node.output[at : at + 1] if name in self.group.outputs]
        return k[names[0]] if names else None

    def finding(
        self,
        count: Callable[[KernelWriter], Expr],
        notes: Size,
        write: Callable[[KernelWriter], None],
    ) -> Variant:
        """`count` gives the size that the node finds, and may leave so many `NOTES` for `write`."""
        if len(self.group.nodes[0].finds) != 1:
            raise Refusal("it finds just one size")
        variant = self.variant("", self.arguments, write)
        return replace(variant, settings=replace(variant.settings, count=count, notes=notes))

    def in_forms(self, *pairs: tuple[str, str]) -> "NodeFrame":
        """With these values in these layouts, whether or not they are tied to a convolution."""
        frame, specs = NodeFrame(self.group, [self.site.dtype()]), self.group.graph.specs
        for name, form in pairs:
            if name in frame.layouts and layout.differ(specs[name].dims):
                frame.layouts[name] = form
        return frame
