"""The generator of DCGAN (Radford et al.), with 64 feature maps in its last hidden layer."""

import math

from collage.optimizer.workloads.net import Net


def dcgan(net: Net) -> None:
    x = net.input("noise", 100, 1, 1)
    for layer, channels in enumerate((512, 256, 128, 64, 3)):
        net.scope = f"/main.{layer}"
        stride, pad, taps = (2, 1, 4) if layer else (1, 0, 1)
        weight = net.weight(x.channels, channels, 4, 4, spread=math.sqrt(2 / taps / x.channels))
        window = {"kernel_shape": (4, 4), "pads": (pad,) * 4, "strides": (stride,) * 2}
        x = net.op("ConvTranspose", x, weight, channels=channels, **window)
        x = net.relu(net.batch_norm(x)) if channels > 3 else net.op("Tanh", x)
    net.output("image", x, 3, 64, 64)
