"""Built-in models at their published sizes, with seeded random weights. They need no download."""

import importlib
from dataclasses import dataclass
from typing import Any

from collage.errors import ModelError

PREFIX = "workload:"


@dataclass(frozen=True)
class Workload:
    location: str
    summary: str


ALL = {
    "bert": Workload("bert:bert", "BERT-base encoder, 128 tokens"),
    "dcgan": Workload("dcgan:dcgan", "DCGAN generator, 64x64"),
    "gcn": Workload("gcn:gcn", "Graph convolutional network, 2 layers, Cora's size"),
    "mobilenetv2": Workload("mobilenet:mobilenetv2", "MobileNetV2, 224x224"),
    "nasnet-a": Workload("nasnet:nasnet_a", "NASNet-A mobile, 224x224"),
    "resnet3d-50": Workload("resnet:resnet3d_50", "3D ResNet-50, 16 frames of 112x112"),
    "resnet50": Workload("resnet:resnet50", "ResNet-50 v1.5, 224x224"),
    "resnext50": Workload("resnet:resnext50", "ResNeXt-50 32x4d, 224x224"),
}


def build(text: str) -> Any:
    """An `onnx.ModelProto`, from a name such as `resnet50`, or `resnet50@8` for a batch of 8."""
    from collage.optimizer.workloads.net import Net

    name, separator, batch = text.strip().lower().partition("@")
    if name not in ALL:
        raise ModelError(f"Unknown workload {name!r}. Choose from: {', '.join(ALL)}.")
    if separator and not (batch.isdecimal() and int(batch)):
        raise ModelError(f"{text!r} needs a batch size of 1 or more, as in {PREFIX}{name}@8.")
    module, function = ALL[name].location.split(":")
    net = Net(name, int(batch or 1))
    getattr(importlib.import_module(f"{__name__}.{module}"), function)(net)
    return net.model()
