"""Sizes that vary from call to call, and the range of them that a module was built for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

MOST_FOUND_ELEMENTS = 1 << 28
"""For a tensor whose size has no stated range, as in context.cc. Indices have 32 bits."""

Sizes = Mapping[str, int]
"""The value of each symbol, on one call."""


@dataclass(frozen=True)
class Formula:
    """A sum of terms, each a whole number times factors: symbols, or (formula, divisor) pairs."""

    text: str
    terms: tuple[tuple[int, tuple[Any, ...]], ...]

    def __str__(self) -> str:
        return self.text

    def value(self, sizes: Sizes) -> int:
        total = 0
        for term, factors in self.terms:
            for item in factors:
                term *= sizes[item] if type(item) is str else item[0].value(sizes) // item[1]
            total += term
        return total

    @property
    def symbol(self) -> str | None:
        """The symbol that it is, if it is no more than one."""
        return self.text if self.terms == ((1, (self.text,)),) else None

    @classmethod
    def from_json(cls, data: Any) -> Any:
        """A size as it was stored: anything that is not a formula stays as it is."""
        if not isinstance(data, dict):
            return data
        terms = tuple(
            (term, tuple(f if isinstance(f, str) else (cls.from_json(f[0]), f[1]) for f in factors))
            for term, factors in data["terms"]
        )
        return cls(data["text"], terms)


def evaluate(shape: Sequence[Any], sizes: Sizes) -> tuple[int, ...]:
    return tuple([size if type(size) is int else size.value(sizes) for size in shape])


def symbols_in(sizes: Iterable[object]) -> Iterator[str]:
    for size in dict.fromkeys(sizes):
        for _, factors in size.terms if isinstance(size, Formula) else ():
            for factor in factors:
                yield from [factor] if isinstance(factor, str) else symbols_in(factor[:1])


@dataclass(frozen=True)
class Bounds:
    """One of the inputs' dimensions: its range, and an input and an axis that have that size."""

    low: int
    high: int
    input: str
    axis: int
    step: int = 1
    """Its sizes are `low` and each `step` from there."""

    def __contains__(self, size: int) -> bool:
        return self.low <= size <= self.high and not (size - self.low) % self.step

    def __str__(self) -> str:
        step, rest = f"/{self.step}" * (self.step > 1), self.low % self.step
        return f"{self.low}..{self.high}{step}" + f"+{rest}" * bool(rest)
