"""Zeros that are put around a convolution's input, as its own padding."""

import numpy as np

from collage.graph.operators import operator
from collage.graph.site import Rewrite, Site
from collage.optimizer.rewrites.rule import Rule, Stage


class PaddingIntoConvolution(Rule):
    stage, pattern = Stage.FUSE, "Conv"

    def rewrite(self, r: Rewrite) -> None:
        before = r.model.producer(r.input(0))
        if before is None or operator(before) != "Pad":
            raise NotImplementedError("nothing pads its input")
        pad = Site(before, r.model)
        r.require(not pad.input(3) and not r.model.mentions(before.input[1:]), "its widths vary")
        pads = np.reshape(pad.numbers(1, "pads", ()), (2, -1))
        zeros = pad.setting("mode", b"constant") == b"constant" and not np.any(
            pad.numbers(2, "value")
        )
        r.require(zeros and pads.size and not pads[:, :2].any() and pads.min() >= 0)
        r.require(not r.settings.pop("auto_pad", b"").startswith(b"SAME"))
        r.settings["pads"] = (pads[:, 2:].reshape(-1) + r.setting("pads", 0)).tolist()
        r.replace(r.op(r.node.op_type, pad.input(0), *r.node.input[1:], **r.settings))
