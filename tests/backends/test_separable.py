"""Depthwise convolutions that are fused with their neighbours."""

import dataclasses

import pytest
from models import Text, failures, optimized
from operators import conv

import collage
from collage.runtime import host


@pytest.fixture(autouse=True)
def as_if_the_cache_were_small(monkeypatch):
    small = dataclasses.replace(host.processor(), l2_bytes=4096)
    monkeypatch.setattr(host, "processor", lambda: small)


def block(t, x, window=(3, 3), groups=44, **attributes):
    wide = t.op("Relu", conv(t, x, 12, 44, (1, 1)))
    made = t.op("Sigmoid", conv(t, wide, 44, 44, window, groups, **attributes))
    return wide, conv(t, made, 44, 12, (1, 1))


def fused(model):
    listing = collage.optimize(model, backends="tvm-tiled", dry_run=True)
    rows = [row for row in listing["candidates"] if row["pattern"] == "separable_conv"]
    return sorted({len(row["nodes"]) for row in rows})


@pytest.mark.parametrize(("batch", "threads"), [(1, 2), (3, 1)])
@pytest.mark.slow
def test_they_are_right_at_edges_and_between_bands(batch, threads):
    t = Text()
    x = t.input(batch, 12, 13, 11)
    t.output(t.op("Add", block(t, x, pads=[1] * 4)[1], x))
    t.output(block(t, x, (5, 3), strides=[2, 2], pads=[1, 0, 3, 1])[1])
    t.output(block(t, x, (2, 1), groups=11, strides=[3, 1], pads=[3, 0, 0, 0])[1])
    t.output(block(t, x, dilations=[2, 1], pads=[2] * 4)[1])
    module = optimized(t.model(), t.inputs, backends="tvm-tiled", threads=threads)
    assert failures(module) == []
    tried = [c for group in module.report["groups"] for c in (group, *group["alternatives"])]
    assert len({tuple(c["nodes"]) for c in tried if c["pattern"] == "separable_conv"}) == 4


def test_an_image_that_something_else_reads_is_left_out():
    t = Text()
    wide, result = block(t, t.input(1, 12, 13, 11))
    t.output(result)
    assert fused(t.model()) == [5]
    t.output(t.op("Neg", wide))
    assert fused(t.model()) == [3]
