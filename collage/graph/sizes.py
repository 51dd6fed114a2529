"""Symbolic sizes, as polynomials in symbols. One that turns out constant is a plain `int`.

Equality is structural. An ordering holds over the symbols' whole ranges or raises `Undecided`, so
code that was written for numbers either stays right for every size or stops.
"""

import itertools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from collage.runtime.sizes import Formula

if TYPE_CHECKING:
    from tvm.ir import Expr, Var

MOST_ENUMERATED = 1 << 22
"""How many sizes may be tried one by one, to prove something of them all."""
MOST_MINIMUMS = 4
"""In a size whose bounds are worked out case by case. Each one triples that work."""

_NUMBERS = itertools.count()
_BY_VARIABLE: "weakref.WeakValueDictionary[str, Symbol]" = weakref.WeakValueDictionary()
"""TVM's passes copy a variable, and only its name leads back to the symbol."""


class Undecided(TypeError):
    """The answer depends on a size that varies."""


@dataclass(eq=False)
class Symbol:
    """As a factor of a `Dim` it is its count of whole steps, so multiples divide exactly."""

    name: str
    anchor: str
    """A value that has this size, along `axis`: an input, or the output that first has it."""
    axis: int
    given: bool = False
    """Whether the inputs give it, as opposed to a node's finding it out."""
    low: int = 0
    high: float = math.inf
    points: tuple[int, ...] = (64,)
    """Its value at each point where the model is measured, the most typical first."""
    step: int = 1
    """Its sizes are `low` and each `step` from there."""
    usual: tuple[int, ...] = ()
    """If the user gave it no range: its size on a typical, a small and a large call."""
    ceilings: tuple[tuple["Dim", int], ...] = ()
    """Sums of it and other symbols, each with the most that it may come to."""

    def __str__(self) -> str:
        return self.name

    @property
    def sizes(self) -> range:
        """Of one that the inputs give."""
        return range(self.low, int(self.high) + 1, self.step)

    def nearest(self, size: float) -> int:
        """Of its sizes."""
        sizes = self.sizes
        return sizes[min(max(round((size - self.low) / self.step), 0), len(sizes) - 1)]

    @cached_property
    def variable(self) -> "Var":
        from tvm import tirx

        _BY_VARIABLE[name := f"size{next(_NUMBERS)}"] = self
        return tirx.Var(name, "int64")

    @property
    def dim(self) -> "Dim":
        return Dim({(self,): self.step, (): self.low % self.step})


@dataclass(frozen=True)
class Quotient:
    """Rounded down. `top` is never negative."""

    top: "Dim"
    bottom: int

    def __str__(self) -> str:
        return f"({self.top})//{self.bottom}"


@dataclass(frozen=True)
class Least:
    """Of two sizes that are never negative, and have no term in common."""

    one: "Dim"
    other: "Size"

    def __str__(self) -> str:
        return f"min({self.one},{self.other})"


Factor = Symbol | Quotient | Least
Factors = tuple[Factor, ...]


class Dim:
    """Arithmetic with a TIR expression gives one of those."""

    __array_priority__ = 1  # NumPy's scalars leave the arithmetic to it

    def __init__(self, terms: Mapping[Factors, int]) -> None:
        order = sorted(terms, key=lambda factors: (not factors, list(map(str, factors))))
        self.terms = {factors: terms[factors] for factors in order if terms[factors]}

    def __str__(self) -> str:
        parts = (
            "*".join(map(str, factors if factors and count == 1 else (count, *factors)))
            for factors, count in self._in_sizes.items()
        )
        return "+".join(parts).replace("+-", "-")

    @cached_property
    def _in_sizes(self) -> Mapping[Factors, int]:
        """The terms with each symbol as its size, where `terms` has its count of steps."""
        if all(symbol.step == 1 for symbol in self.symbols):
            return self.terms
        total: Size = 0
        plain = {s: Symbol(s.name, s.anchor, s.axis) for s in self.symbols}
        for factors, count in self.terms.items():
            term: Size = 1
            for f in factors:
                if not isinstance(f, Symbol):
                    term *= Dim({(f,): 1})
                elif count % f.step:
                    term *= Dim({(Quotient(plain[f].dim, f.step),): 1})
                else:
                    term, count = term * (plain[f].dim - f.low % f.step), count // f.step
            total += term * count
        return _terms(total)

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(tuple(self.terms.items()))

    def __add__(self, other: "Size") -> "Size":
        if not _is_size(other):
            return self._like(other) + other
        total = Counter(self.terms)
        total.update(_terms(other))
        return _simplest(total)

    def __mul__(self, other: "Size") -> "Size":
        if not _is_size(other):
            return self._like(other) * other
        total: Counter[Factors] = Counter()
        for (a, m), (b, n) in itertools.product(self.terms.items(), _terms(other).items()):
            total[tuple(sorted(a + b, key=str))] += m * n
        return _simplest(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other if _is_size(other) else self._like(other) - other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other if _is_size(other) else other - self._like(other)

    def __floordiv__(self, other: "Size") -> "Size":
        if (exact := quotient(self, other)) is not None:
            return exact
        if isinstance(other, Dim) or other < 1:
            raise Undecided(f"{self} divided by {other}")
        whole = _simplest({factors: count // other for factors, count in self.terms.items()})
        rest = self - whole * other
        if not isinstance(rest, Dim):
            return whole
        for (inner, *more), count in ((f, n) for f, n in rest.terms.items() if f):
            if isinstance(inner, Quotient) and not more and count == 1:  # one division will do
                top = inner.top + (rest - Dim({(inner,): 1})) * inner.bottom
                return whole + top // (inner.bottom * other)
        common = math.gcd(other, *(count for factors, count in rest.terms.items() if factors))
        top = _simplest({factors: count // common for factors, count in rest.terms.items()})
        assert isinstance(top, Dim)
        low, high = _term_bounds(factors := (Quotient(top, other // common),), 1)
        return whole + (int(low) if low == high else Dim({factors: 1}))

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __lt__(self, other: "Size") -> bool:
        low, high = bounds(self - other)
        if low < 0 <= high:
            raise Undecided(f"whether {self} is less than {other}")
        return high < 0

    def __le__(self, other: "Size") -> bool:
        return bool(self - 1 < other)

    def __gt__(self, other: "Size") -> bool:
        return not self <= other

    def __ge__(self, other: "Size") -> bool:
        return not self < other

    def _number(self, *_: object) -> NoReturn:
        raise Undecided(f"the value of {self}")

    __int__ = __float__ = __pow__ = __truediv__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _number

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        factors = (factor for factors in self.terms for factor in factors)
        return frozenset().union(
            *([f] if isinstance(f, Symbol) else symbols_in(vars(f).values()) for f in factors)
        )

    @cached_property
    def extremes(self) -> tuple[float, float]:
        low, high = zip(_by_terms(self), *_by_cases(self), *_by_ceilings(self), strict=True)
        return max(low), min(high)

    @property
    def typical(self) -> int:
        return at(self, 0)

    def fold(self, symbol: Any, divide: Any = operator.floordiv, smaller: Any = min) -> Any:
        """Its value, given that of each symbol, and ways to divide and to take the less of two."""
        total: Any = None
        for factors, count in self.terms.items():
            term: Any = None if factors and count == 1 else count
            for f in factors:
                if isinstance(f, Quotient):
                    value = divide(f.top.fold(symbol, divide, smaller), f.bottom)
                elif isinstance(f, Least):
                    other = f.other
                    other = other.fold(symbol, divide, smaller) if isinstance(other, Dim) else other
                    value = smaller(f.one.fold(symbol, divide, smaller), other)
                else:
                    value = symbol(f) if f.step == 1 else divide(symbol(f), f.step)
                term = value if term is None else term * value
            total = term if total is None else total + term
        return total

    def expression(self, dtype: str = "int64") -> "Expr":
        """In TIR."""
        from tvm import tirx

        if dtype == "int64":
            return self.fold(lambda symbol: symbol.variable, tirx.floordiv, tirx.min)
        return self.fold(lambda symbol: tirx.Cast(dtype, symbol.variable), tirx.truncdiv, tirx.min)

    def __tvm_ffi_object__(self) -> "Expr":
        return self.expression()

    def _like(self, other: "Expr") -> "Expr":
        if not hasattr(other, "ty"):
            raise Undecided(f"the value of {self}")
        return self.expression("int32" if str(other.ty.dtype) == "int32" else "int64")

    def stored(self) -> Formula:
        terms = tuple((n, tuple(map(_stored, fs))) for fs, n in self._in_sizes.items())
        return Formula(str(self), terms)


Size = int | Dim
Ends = tuple[float, float]


def _is_size(value: object) -> bool:
    return isinstance(value, Dim | Integral)


def _terms(size: Size) -> Mapping[Factors, int]:
    return size.terms if isinstance(size, Dim) else {(): int(size)}


def _simplest(terms: Mapping[Factors, int]) -> Size:
    kept = {factors: count for factors, count in terms.items() if count}
    return Dim(kept) if any(kept) else kept.get((), 0)


def quotient(top: Size, bottom: Size) -> Size | None:
    """`top / bottom` if that is exact for every size, or else None."""
    result: Size = 0
    divisor = _terms(bottom)
    if bottom == 0:
        return None

    def leading(terms: Mapping[Factors, int]) -> Factors:
        return max(terms, key=lambda factors: (len(factors), list(map(str, factors))))

    lead = leading(divisor)
    while top != 0:
        factors = leading(terms := _terms(top))
        if Counter(lead) - Counter(factors) or terms[factors] % divisor[lead]:
            return None
        left = tuple(sorted((Counter(factors) - Counter(lead)).elements(), key=str))
        step = _simplest({left: terms[factors] // divisor[lead]})
        result, top = result + step, top - step * bottom
    return result


def least(a: Size, b: Size) -> Size:
    if surely(a, b) or surely(b, a):
        return a if surely(a, b) else b
    gap = _terms(a - b)
    scale = math.gcd(*gap.values())
    more, less = (_simplest({f: max(n * s // scale, 0) for f, n in gap.items()}) for s in (1, -1))
    one, other = sorted((more, less), key=lambda size: (isinstance(size, int), str(size)))
    assert isinstance(one, Dim)
    return a + (Dim({(Least(one, other),): 1}) - more) * scale


def greatest(a: Size, b: Size) -> Size:
    return a + b - least(a, b)


def minimums(size: Size) -> set[Least]:
    """Those inside others too."""
    inner = {f for factors in _terms(size) for f in factors if not isinstance(f, Symbol)}
    nested = (minimums(part) for factor in inner for part in vars(factor).values())
    return {factor for factor in inner if isinstance(factor, Least)}.union(*nested)


def bounds(size: Size) -> tuple[float, float]:
    """No value of it is less than the first or more than the second."""
    return size.extremes if isinstance(size, Dim) else (float(size), float(size))


def _by_terms(size: Size) -> Ends:
    """Terms in one symbol that pull apart, as in `n - 2*(n//2)`, are tried together."""
    parts: dict[frozenset[Symbol], dict[Factors, int]] = {}
    for factors, count in _terms(size).items():
        parts.setdefault(Dim({factors: 1}).symbols, {})[factors] = count
    ends = []
    for (symbol, *others), terms in ((s or [None], terms) for s, terms in parts.items()):
        mixed = min(terms.values()) < 0 < max(terms.values())
        if symbol and mixed and not others and (tried := _telling(Dim(terms), symbol)).size:
            values = over(Dim(terms), {symbol: tried})
            ends.append((float(values.min()), float(values.max())))
        else:
            ends += [_term_bounds(factors, count) for factors, count in terms.items()]
    return sum(low for low, _ in ends), sum(high for _, high in ends)


def _telling(size: Dim, symbol: Symbol) -> np.ndarray:
    """The symbol's sizes among which `size` has its extremes, unless those are too many."""
    own, period = symbol.sizes if symbol.high < 2**32 else range(0), _period(size)
    parts = [own[:period], own[-period:]] if period else [own]
    parts = parts if len(parts[0]) <= MOST_ENUMERATED else [range(0)]
    return np.concatenate([np.arange(part.start, part.stop, part.step) for part in parts])


def _period(size: Dim) -> int:
    """After so many of its symbol's steps it has always changed by the same, or else 0."""
    periods = [int(max(map(len, size.terms)) == 1)]
    for factor in (f for factors in size.terms for f in factors if not isinstance(f, Symbol)):
        periods.append(factor.bottom * _period(factor.top) if isinstance(factor, Quotient) else 0)
    return math.lcm(*periods)


def _by_cases(size: Dim) -> Iterator[Ends]:
    """With the least of two as a factor, it is the less, or the more, of what each would give."""
    if len(minimums(size)) > MOST_MINIMUMS:
        return
    for factor in [f for factors in size.terms for f in factors if isinstance(f, Least)][:1]:
        part = _simplest({factors: n for factors, n in size.terms.items() if factor in factors})
        times = quotient(part, Dim({(factor,): 1})) or 0
        cases = (bounds(size - part + times * each) for each in (factor.one, factor.other))
        low, high = zip(*cases, strict=True)
        yield (max if surely(times, 0) else min)(low), (min if surely(0, times) else max)(high)


def _by_ceilings(size: Dim) -> Iterator[Ends]:
    for total, most in {each for symbol in size.symbols for each in symbol.ceilings}:
        for times in {size.terms.get(factors, 0) // n for factors, n in total.terms.items()} - {0}:
            low, high = _by_terms(size + (most - total) * times)
            yield (-math.inf, high) if times > 0 else (low, math.inf)


def _term_bounds(factors: Factors, count: int) -> Ends:
    ends = [float(count)] * 2
    for f in factors:
        if isinstance(f, Least):
            top, by = tuple(map(min, bounds(f.one), bounds(f.other))), 1
        elif isinstance(f, Quotient):
            top, by = bounds(f.top), f.bottom
        else:
            top, by = (f.low, f.high), f.step
        own = (end if end == math.inf else end // by for end in top)
        ends = [end and other and end * other for end, other in zip(ends, own, strict=True)]
    return min(ends), max(ends)


def surely(a: Size, b: Size) -> bool:
    """Whether `a <= b` for every size."""
    return bounds(b - a)[0] >= 0 if isinstance(b - a, Dim) else bool(a <= b)


def at(size: Size, point: int) -> int:
    if not isinstance(size, Dim):
        return int(size)
    return int(size.fold(lambda s: s.points[min(point, len(s.points) - 1)]))


def over(size: Size, values: Mapping[Symbol, int | np.ndarray]) -> np.ndarray:
    """Its value at many sizes at once, given as arrays that broadcast."""
    if not isinstance(size, Dim):
        return np.asarray(size)
    return np.asarray(size.fold(values.get, np.floor_divide, np.minimum))


def expected_top(size: Size) -> int:
    """With stated ranges at their tops, and other symbols as large as they are known to come."""
    if not isinstance(size, Dim):
        return size
    return int(size.fold(lambda s: s.high if s.given and not s.usual else max(s.usual or s.points)))


def samples(size: Size) -> list[int]:
    """Its different values at the points where the model is measured, the most typical first."""
    count = max((len(symbol.points) for symbol in symbols_in([size])), default=1)
    return list(dict.fromkeys(max(at(size, point), 1) for point in range(count)))


def symbols_in(sizes: Iterable[object] | None) -> frozenset[Symbol]:
    found = (size.symbols for size in (() if sizes is None else sizes) if isinstance(size, Dim))
    return frozenset().union(*found)


def ordered(symbols: Iterable[Symbol]) -> tuple[Symbol, ...]:
    """The order in which a kernel takes them."""
    return tuple(sorted(set(symbols), key=str))


def measure(symbols: Iterable[Symbol], values: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The symbols' values on one call, from that call's anchors."""
    return {symbol.name: int(values[symbol.anchor].shape[symbol.axis]) for symbol in symbols}


def plainest(values: object, dtype: str) -> np.ndarray:
    """As an array of numbers, unless some element is symbolic."""
    array = np.asarray(values, object)
    return array if any(isinstance(item, Dim) for item in array.flat) else array.astype(dtype)


def stored(size: Size) -> int | Formula:
    return size.stored() if isinstance(size, Dim) else size


def _stored(factor: Factor) -> object:
    if isinstance(factor, Least):
        other = stored(factor.other)
        return factor.one.stored(), Formula.of(other) if isinstance(other, int) else other
    return factor.name if isinstance(factor, Symbol) else (factor.top.stored(), factor.bottom)


def from_expression(value: "Expr") -> Size:
    """The size that a TIR expression stands for."""
    kind = type(value).__name__
    if kind in ("IntImm", "int"):
        return int(value)
    if kind == "Var" and value.name in _BY_VARIABLE:
        return _BY_VARIABLE[value.name].dim
    if kind == "Cast":
        return from_expression(value.value)
    if kind not in _OPERATORS:
        raise Undecided(f"the size {value}")
    return _OPERATORS[kind](from_expression(value.a), from_expression(value.b))


_OPERATORS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "FloorDiv": lambda a, b: a // b,
    "FloorMod": lambda a, b: a % b,
    "Min": least,
    "Max": greatest,
}
