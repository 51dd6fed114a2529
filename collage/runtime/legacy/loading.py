"""Loading a stored VM program."""

from collections.abc import Mapping

import numpy as np

from collage.runtime.context import Context
from collage.runtime.device import Device
from collage.runtime.legacy.context import VmContext
from collage.runtime.legacy.machine import Machine
from collage.runtime.legacy.program import VmProgram
from collage.runtime.loading import BaseLoaded, ContextView, Held


class VmLoaded(BaseLoaded):
    def __init__(
        self, program: VmProgram, weights: Mapping[str, np.ndarray], device: Device, held: Held
    ) -> None:
        with device.selected():
            self.machine = Machine(program, device)
        super().__init__(program, weights, device, held)
        self._program = program

    def context(self) -> Context:
        program, device, machine, sizes = self._program, self.device, self.machine, dict[str, int]()
        with device.selected():
            view = ContextView(sizes) if device.is_host else device
            machine.start({symbol: each.bind(view) for symbol, each in self.externals.items()})
            if device.is_host:
                return VmContext(program, machine, self.weights, sizes)
            from collage.runtime.cuda.context import CudaContext
            from collage.runtime.legacy.gpu import VmLayout

            return CudaContext(program, device, VmLayout(program, machine, self.weights, device))
