"""MobileNetV2 (Sandler et al.)."""

from collage.optimizer.workloads.net import Net, Value

# Expansion, channels, blocks, and the first block's stride.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenetv2(net: Net) -> None:
    def relu6(value: Value) -> Value:
        return net.op("Clip", value, net.constant(0.0), net.constant(6.0))

    x = relu6(net.conv(net.input("input", 3, 224, 224), 32, (3, 3), 2))
    for stage, (expansion, channels, blocks, stride) in enumerate(_STAGES):
        for block in range(blocks):
            net.scope = f"/features.{stage}.{block}"
            y = relu6(net.conv(x, x.channels * expansion, (1, 1))) if expansion > 1 else x
            y = relu6(net.conv(y, y.channels, (3, 3), 1 if block else stride, groups=y.channels))
            y = net.conv(y, channels, (1, 1), gain=0.5 if block else 1.0)
            x = net.op("Add", x, y) if block else y
    net.scope = "/features.last"
    net.classify(relu6(net.conv(x, 1280, (1, 1))), 1000)
