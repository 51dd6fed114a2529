"""Branches and loops."""

from collage.graph.operators import Operator, Trait

OPERATORS = [
    Operator("If", Trait.CONTROL, settings=(0,)),
    Operator("Loop", Trait.CONTROL, settings=(0, 1)),
    Operator("Scan", Trait.CONTROL),
]
