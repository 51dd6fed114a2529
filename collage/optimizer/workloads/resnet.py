"""ResNet (He et al.), ResNeXt (Xie et al.), 3D ResNet (Hara et al.)."""

from collage.optimizer.workloads.net import Net, Value


def resnet50(net: Net) -> None:
    stem = net.conv(net.input("input", 3, 224, 224), 64, (7, 7), 2)
    net.classify(_body(net, stem, rank=2), 1000)


def resnext50(net: Net) -> None:
    stem = net.conv(net.input("input", 3, 224, 224), 64, (7, 7), 2)
    net.classify(_body(net, stem, rank=2, width=128, groups=32), 1000)


def resnet3d_50(net: Net) -> None:
    stem = net.conv(net.input("input", 3, 16, 112, 112), 64, (7, 7, 7), (1, 2, 2))
    net.classify(_body(net, stem, rank=3), 400)


def _body(net: Net, x: Value, rank: int, width: int = 64, groups: int = 1) -> Value:
    one, three = (1,) * rank, (3,) * rank
    x = net.op("MaxPool", net.relu(x), kernel_shape=three, pads=one * 2, strides=(2,) * rank)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            net.scope = f"/layer{stage + 1}.{block}"
            stride, channels = 2 if stage and not block else 1, 256 << stage
            y = net.relu(net.conv(x, width << stage, one))
            y = net.relu(net.conv(y, width << stage, three, stride, groups))
            y = net.conv(y, channels, one, gain=0.25)
            shortcut = x if block else net.conv(x, channels, one, stride, gain=1.0)
            x = net.relu(net.op("Add", y, shortcut))
    return x
