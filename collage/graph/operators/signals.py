"""Fourier transforms, and their windows."""

from collage.graph.operators import Operator

OPERATORS = [
    Operator("BlackmanWindow HammingWindow HannWindow", settings=(0,)),
    Operator("MelWeightMatrix", settings=(0, 1)),
    Operator("DFT", settings=(1, 2)),
    Operator("STFT", settings=(1, 3)),
]
