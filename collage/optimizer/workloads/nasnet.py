"""NASNet-A mobile (Zoph et al.): three stacks of four normal cells, 1,056 final channels."""

from collage.optimizer.workloads.net import Net, Value

_FILTERS, _CELLS = 44, 4


def nasnet_a(net: Net) -> None:
    x = net.conv(net.input("input", 3, 224, 224), 32, (3, 3), 2, gain=1.0, pads=(0, 0, 0, 0))
    cells = _Cells(net, x)
    for filters in (_FILTERS // 4, _FILTERS // 2):
        cells.reduce(filters)
    for stack in range(3):
        if stack:
            cells.reduce(_FILTERS << stack)
        for _ in range(_CELLS):
            cells.normal(_FILTERS << stack)
    net.classify(net.relu(cells.last), 1000)


class _Cells:
    """Each cell reads the outputs of the last two."""

    def __init__(self, net: Net, stem: Value) -> None:
        self.net, self.before, self.last = net, stem, stem
        self._count, self._just_reduced = 0, False

    def normal(self, filters: int) -> None:
        old, new = self._inputs(filters)
        sums = [
            self._add(self._separable(new, filters, 5), self._separable(old, filters, 3)),
            self._add(self._separable(old, filters, 5), self._separable(old, filters, 3)),
            self._add(self._pool("AveragePool", new), old),
            self._add(self._pool("AveragePool", old), self._pool("AveragePool", old)),
            self._add(self._separable(new, filters, 3), new),
        ]
        self._finish([old, *sums], reduced=False)

    def reduce(self, filters: int) -> None:
        old, new = self._inputs(filters)
        first = self._add(self._separable(new, filters, 5, 2), self._separable(old, filters, 7, 2))
        peak = self._pool("MaxPool", new, 2)
        second = self._add(peak, self._separable(old, filters, 7, 2))
        third = self._add(self._pool("AveragePool", new, 2), self._separable(old, filters, 5, 2))
        fourth = self._add(self._pool("AveragePool", first), second)
        fifth = self._add(self._separable(first, filters, 3), peak)
        self._finish([second, third, fourth, fifth], reduced=True)

    def _inputs(self, filters: int) -> tuple[Value, Value]:
        net, old = self.net, self.before
        net.scope = f"/cell_{self._count}"
        if self._just_reduced:
            old = self._halve(net.relu(old), filters)
        elif self._count:
            old = net.conv(net.relu(old), filters, (1, 1), gain=1.0)
        return old, net.conv(net.relu(self.last), filters, (1, 1), gain=1.0)

    def _halve(self, x: Value, filters: int) -> Value:
        """Two strided paths, the second shifted by a pixel."""
        net = self.net
        padded = net.op("Pad", x, net.constant([0, 0, 0, 0, 0, 0, 1, 1]))
        shifted = net.op("Slice", padded, *map(net.constant, ([1, 1], [2**31, 2**31], [2, 3])))
        halves = [
            net.conv(
                net.op("AveragePool", path, kernel_shape=(1, 1), strides=(2, 2)),
                filters // 2,
                (1, 1),
                gain=1.0,
                bias=False,
            )
            for path in (x, shifted)
        ]
        return net.batch_norm(net.op("Concat", *halves, channels=filters, axis=1))

    def _separable(self, x: Value, filters: int, size: int, stride: int = 1) -> Value:
        net = self.net
        for step in (stride, 1):
            x = net.conv(net.relu(x), x.channels, (size, size), step, groups=x.channels, bias=False)
            x = net.conv(x, filters, (1, 1), gain=1.0)
        return x

    def _pool(self, kind: str, x: Value, stride: int = 1) -> Value:
        return self.net.op(kind, x, kernel_shape=(3, 3), pads=(1,) * 4, strides=(stride,) * 2)

    def _add(self, left: Value, right: Value) -> Value:
        return self.net.op("Add", left, right)

    def _finish(self, parts: list[Value], reduced: bool) -> None:
        joined = self.net.op("Concat", *parts, channels=sum(p.channels for p in parts), axis=1)
        self.before, self.last = self.last, joined
        self._count, self._just_reduced = self._count + 1, reduced
