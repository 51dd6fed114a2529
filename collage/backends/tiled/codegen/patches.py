"""A convolution as a product: each row is the patch of one output pixel, read where it lies."""

import math
from collections.abc import Iterable, Sequence

from tvm import tirx

from collage.backends.shared.numbers import Expr
from collage.backends.tiled.codegen.frame import KernelWriter
from collage.backends.tiled.codegen.geometry import Geometry, inside
from collage.backends.tiled.codegen.product import Product, TileWork
from collage.backends.tiled.codegen.writer import Pointer, neighbours, ravel, unravel


def accumulate(
    k: KernelWriter,
    product: Product,
    geometry: Geometry,
    image: Pointer,
    zeros: Pointer | None,
    work: TileWork,
    sparse: bool = False,
    pixels: Iterable[Sequence[Expr]] | None = None,
) -> None:
    """One tile. Padding is read from `zeros`, unless the image has its own.

    `pixels` gives each row's image and position, where the rows are not simply a run of results.
    """
    axes, channels, rows = geometry.axes, geometry.channels, range(work.sums.rows)
    run = channels // geometry.groups
    image, width = image + work.batch * run, product.tile.columns

    def multiply(pointers: list[Pointer], done: Expr, depth: int) -> None:
        if sparse:
            work.sums.multiply_sparse(pointers, work.panel + done * width, depth, width)
        else:
            ahead = work.ahead and work.ahead.after(done)
            work.sums.multiply(pointers, work.panel + done * width, depth, width, 1, ahead)

    if geometry.pointwise and pixels is None:
        first = k.pin(image + work.row * channels)
        multiply([first + row * channels for row in rows], 0, product.depth)
        return
    window = geometry.window
    if zeros is None and geometry.groups == 1 and axes[-1].dilation == 1:
        run, window = run * window[-1], (*window[:-1], 1)
    corners = []
    for batch, *position in pixels or neighbours(k, work.row, len(rows), geometry.outs):
        corner = [k.let(axis.source(at, 0)) for axis, at in zip(axes, position, strict=True)]
        corners.append((corner, k.let(ravel([batch, *corner], geometry.sizes) * channels)))
    with k.loop(math.prod(window)) as tap:
        shifts = [k.let(at * a.dilation) for a, at in zip(axes, unravel(tap, window), strict=True)]
        shifted = k.pin(image + ravel([0, *shifts], geometry.sizes) * channels)
        pointers, tests = [], []
        for corner, offset in corners:
            if zeros is None:
                pointers.append(k.pin(shifted + offset))
                continue
            checked = [i for i, axis in enumerate(axes) if axis.padded]
            tests.append(
                inside([corner[i] + shifts[i] for i in checked], [axes[i].size for i in checked])
            )
            pointers.append(k.choose(tests[-1], shifted + offset, zeros))
        skippable = tests and not any(isinstance(test, bool) for test in tests)
        with k.when(tirx.any(*tests) if skippable else True):
            multiply(pointers, tap * run, run)
