"""The innermost step of a product.

It takes `run` neighbours from a row of the left operand, gives them to every lane, and adds to each
lane their dot product with `run` weights of its own. So an instruction is 1 x `lanes` x `run`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from collage.backends.shared.numbers import Expr
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget


@dataclass(frozen=True)
class Microkernel:
    """By default, a multiply-add in float32."""

    name: str = ""
    left: str = "float32"
    """The type that the left operand is read in. Any other is converted first."""
    sums: str = "float32"
    run: int = 1
    convert: Callable[[Weight], Weight] = lambda weight: weight
    """Gives weights the type that `dot` reads."""
    dot: Callable[..., Expr] = lambda sums, left, right: left * right + sums
    llvm: str = ""
    """The functions that `dot` calls, if any."""
    lanes: int | None = None
    """The width of vector that its instruction is for, if it has one."""
    machine: str | None = None
    needs: frozenset[str] = frozenset()
    """The extensions that it uses, as Linux names them."""
    held: int = 1
    """The registers that one vector of weights takes during a step."""
    spare: int = 1
    """The registers that a step needs beside the sums and the weights."""
    words: int = 1
    """The runs that one step takes."""

    @property
    def unit(self) -> int:
        """The depth of one step."""
        return self.run * self.words

    def runs_on(self, cpu: CpuTarget) -> bool:
        fits = self.lanes in (None, cpu.lanes) and self.machine in (None, cpu.processor.machine)
        return fits and self.needs <= cpu.extensions


MULTIPLY_ADD = Microkernel()
