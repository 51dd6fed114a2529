"""Sizes that vary from call to call, and the range of them that a module was built for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

NO_LIMIT = 2**31 - 1
"""The top of a range that neither the model nor the user has limited."""
MOST_FOUND_ELEMENTS = 2**31 - 2**24
"""In a tensor whose size varies, as in call.h. Kernels' offsets have 32 bits."""

Sizes = Mapping[str, int]
"""The value of each symbol, on one call."""


@dataclass(frozen=True)
class Formula:
    """A sum of terms, each a whole number times factors.

    A factor is a symbol, a (formula, divisor) pair, or two formulas, of which it is the less.
    """

    text: str
    terms: tuple[tuple[int, tuple[Any, ...]], ...]

    def __str__(self) -> str:
        return self.text

    def value(self, sizes: Sizes) -> int:
        total = 0
        for term, factors in self.terms:
            for item in factors:
                if type(item) is str:
                    term *= sizes[item]
                elif type(item[1]) is int:
                    term *= item[0].value(sizes) // item[1]
                else:
                    term *= min(item[0].value(sizes), item[1].value(sizes))
            total += term
        return total

    @property
    def symbol(self) -> str | None:
        """The symbol that it is, if it is no more than one."""
        return self.text if self.terms == ((1, (self.text,)),) else None

    @classmethod
    def of(cls, number: int) -> "Formula":
        return cls(str(number), ((number, ()),))

    @classmethod
    def from_json(cls, data: Any) -> Any:
        """A size as it was stored: anything that is not a formula stays as it is."""
        if not isinstance(data, dict):
            return data
        terms = tuple(
            (term, tuple(f if isinstance(f, str) else tuple(map(cls.from_json, f)) for f in own))
            for term, own in data["terms"]
        )
        return cls(data["text"], terms)


def evaluate(shape: Sequence[Any], sizes: Sizes) -> tuple[int, ...]:
    return tuple([size if type(size) is int else size.value(sizes) for size in shape])


def symbols_in(sizes: Iterable[object]) -> Iterator[str]:
    for size in dict.fromkeys(sizes):
        for _, factors in size.terms if isinstance(size, Formula) else ():
            for factor in factors:
                yield from [factor] if isinstance(factor, str) else symbols_in(factor)


@dataclass(frozen=True)
class Bounds:
    """One of the inputs' dimensions: its range, and an input and an axis that have that size."""

    low: int
    high: int
    input: str
    axis: int
    step: int = 1
    """Its sizes are `low` and each `step` from there."""
    ceilings: tuple[tuple[Formula, int], ...] = ()
    """Sums of it and other dimensions, each with the most that it may come to."""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Bounds":
        ceilings = ((Formula.from_json(total), most) for total, most in data.get("ceilings", ()))
        return replace(cls(**data), ceilings=tuple(ceilings))

    def __contains__(self, size: int) -> bool:
        return self.low <= size <= self.high and not (size - self.low) % self.step

    def __str__(self) -> str:
        step, rest = f"/{self.step}" * (self.step > 1), self.low % self.step
        high = "any" if self.high + self.step > NO_LIMIT else self.high
        return f"{self.low}..{high}{step}" + f"+{rest}" * bool(rest)
