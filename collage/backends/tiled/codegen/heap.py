"""Putting items in order, with a binary heap. Of two that are equal, the earlier comes first."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from collage.backends.shared.numbers import Expr, bits_as, cast, type_of
from collage.backends.tiled.codegen.writer import Pointer, Writer, div, index

ORDERED = ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64")
"""The types that have a `key`."""


def key(k: Writer, x: Expr) -> Expr:
    """An integer in the same order as the number. A NaN is above all, and the zeros are equal."""
    whole = "int64" if type_of(x).endswith("64") else "int32"
    if "float" not in type_of(x):
        return cast(whole, x)
    x, top = k.let(cast(whole.replace("int", "float"), x)), tirx.max_value(whole)
    size = k.let(bits_as(whole, x) & top)
    return k.let(tirx.Select(tirx.isnan(x), top, tirx.Select(bits_as(whole, x) < 0, -size, size)))


@dataclass(frozen=True)
class Order:
    """A heap holds a word of 64 bits for each item."""

    word: Callable[[Expr], Expr]
    """From an item's number."""
    ahead: Callable[[Expr, Expr], Expr]
    """Whether the first of two words comes before the second."""

    @staticmethod
    def item(word: Expr) -> Expr:
        return cast("int32", word)

    @classmethod
    def of(cls, k: Writer, value: Callable[[Expr], Expr], dtype: str, largest: bool) -> "Order":
        """By each item's value. One of up to 32 bits is in its word."""

        def rank(item: Expr) -> Expr:
            return ~key(k, value(item)) if largest else key(k, value(item))

        def by_values(a: Expr, b: Expr) -> Expr:
            one, other = (k.let(rank(cls.item(word))) for word in (a, b))
            return tirx.any(one < other, tirx.all(one == other, a < b))

        if dtype.endswith("64"):
            return cls(wide, by_values)
        return cls(lambda item: wide(rank(item)) << 32 | wide(item), lambda a, b: a < b)

    def reversed(self) -> "Order":
        return Order(self.word, lambda a, b: self.ahead(b, a))


def wide(number: Expr) -> Expr:
    return cast("int64", index(number))


@dataclass(frozen=True)
class Heap:
    """Its root is the first of its words in the order."""

    k: Writer
    words: Pointer
    order: Order

    def __getitem__(self, at: Expr) -> Expr:
        return self.k.let((self.words + at).raw())

    def arrange(self, count: Expr) -> None:
        with self.k.loop(half := div(count, 2)) as step:
            self.sink(self[half - 1 - step], half - 1 - step, count)

    def sink(self, word: Expr, start: Expr, count: Expr) -> None:
        """Put a word in the place of another, or as far below it as it belongs."""
        k = self.k
        word, at, end = k.let(word), k.register(index(start)), k.register(index(count))
        with k.repeat(at.get() < end.get() >> 1):
            left = k.let(2 * at.get() + 1)
            right = k.let(tirx.min(left + 1, end.get() - 1))
            child = k.let(tirx.Select(self.order.ahead(self[right], self[left]), right, left))
            best = self[child]
            rises = k.let(self.order.ahead(best, word))
            with k.when(rises):
                k.store(self.words + at.get(), best)
                at.set(child)
            with k.when(tirx.Not(rises)):
                end.set(index(0))
        k.store(self.words + at.get(), word)

    def take(self, count: Expr) -> Expr:
        """The root of a heap of that many. It goes to the end, past the others."""
        root, last = self[0], self.k.let(index(count) - 1)
        self.sink(self[last], 0, last)
        self.k.store(self.words + last, root)
        return root

    def drain(self, count: Expr) -> None:
        """Leave its words in the opposite of the order."""
        with self.k.loop(count) as step:
            self.take(index(count) - step)
