"""A matrix in memory."""

from dataclasses import dataclass

from collage.backends.shared.numbers import Expr
from collage.backends.tiled.codegen.writer import Pointer


@dataclass(frozen=True)
class Matrix:
    start: Pointer
    rows: Expr
    columns: int
    down: Expr
    across: Expr = 1
    """With `down`, the steps in elements from one column and from one row to the next."""
