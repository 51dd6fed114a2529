"""The operands that say what an operator does, or how large its result is."""

from collections.abc import Callable, Iterable, Mapping

import onnx

from collage.graph.model import reads

OPERANDS = {
    **dict.fromkeys(["BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"], (0,)),
    **dict.fromkeys(["AffineGrid", "CenterCropPad", "CumProd", "CumSum", "Expand"], (1,)),
    **dict.fromkeys(["OneHot", "Reshape", "Split", "Squeeze", "Tile", "TopK"], (1,)),
    **dict.fromkeys(["Unsqueeze", "Upsample", "Reduce"], (1,)),
    **dict.fromkeys(["Dropout", "MaxUnpool"], (2,)),
    **dict.fromkeys(["Col2Im", "DFT"], (1, 2)),
    **dict.fromkeys(["Pad", "STFT"], (1, 3)),
    "MelWeightMatrix": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}


def sources(
    nodes: Iterable[onnx.NodeProto],
    operands: Mapping[str, tuple[int, ...]] = OPERANDS,
    through: Callable[[str], bool] = bool,
) -> set[str]:
    """The values that those operands are computed from, by way of values that pass `through`."""
    makers, waiting = {}, []
    for node in nodes:
        makers.update(dict.fromkeys(node.output, node))
        kind = "Reduce" if node.op_type.startswith("Reduce") else node.op_type
        waiting += [name for i, name in enumerate(node.input) if i in operands.get(kind, ())]
    found = set()
    while waiting:
        if (name := waiting.pop()) not in found and through(name):
            found.add(name)
            maker = makers.get(name)
            if maker is not None and maker.op_type not in ("Shape", "Size"):
                waiting += maker.input[:1] if maker.op_type == "CastLike" else reads(maker)
    return found
