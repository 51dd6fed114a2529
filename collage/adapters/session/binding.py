"""ONNX Runtime's `IOBinding`, for a session on a module."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from collage.adapters.session import values
from collage.errors import InputError
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.spec import Arrays


class IOBinding:
    def __init__(
        self, inputs: Collection[str], outputs: Collection[str], wait: Callable[[], None]
    ) -> None:
        """`wait` waits for the session's device."""
        self._names, self._wait = {"input": inputs, "output": outputs}, wait
        self.inputs: Arrays = {}
        self.outputs: Arrays = {}
        """The caller's memory for each, or the kind and the index of the device to make it on."""
        self._results: Arrays = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.inputs[self._known("input", name)] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[self._known("input", name)] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        own = values.at_address(device_type, device_id, element_type, shape, buffer_ptr)
        self.bind_cpu_input(name, own)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            values.check_device(device_type)
            own = device_type, device_id
        elif element_type is None or shape is None:
            raise InputError("Give element_type and shape too, for memory of your own.")
        else:
            own = values.at_address(device_type, device_id, element_type, shape, buffer_ptr)
        self.outputs[self._known("output", name)] = own

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self.outputs[self._known("output", name)] = ortvalue

    def get_outputs(self) -> list[Any]:
        return list(map(values.wrapped, self._made()))

    def get_outputs_as_ortvaluevector(self) -> Any:
        vector = engine.library().capi._pybind_state.OrtValueVector()
        for value in self._made():  # DLPack lets the vector keep the memory
            own = value if values.is_theirs(value) else engine.library().OrtValue.from_dlpack(value)
            vector.push_back(own._get_c_value())
        return vector

    def copy_outputs_to_cpu(self) -> list[Any]:
        made = (self._results[name] for name in self.outputs if name in self._results)
        return [np.array(values.unwrapped(value)) for value in made]

    def clear_binding_inputs(self) -> None:
        self.inputs = {}

    def clear_binding_outputs(self) -> None:
        self.outputs, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        self._wait()

    def synchronize_outputs(self) -> None:
        """A run has ended when it returns."""

    def destinations(self) -> Arrays:
        return {name: own for name, own in self.outputs.items() if type(own) is not tuple}

    def finish(self, results: list[Any]) -> None:
        self._results = dict(zip(self.outputs, results, strict=True))

    def run_on(self, session: Any, run_options: Any) -> None:
        """Run one of ONNX Runtime's own sessions on what is bound here."""
        theirs, kept = session.io_binding(), []
        for name, value in self.inputs.items():
            kept.append(values.wrapped(value))
            theirs.bind_ortvalue_input(name, kept[-1])
        for name, own in self.outputs.items():
            if type(own) is tuple:
                theirs.bind_output(name, *own)
            else:
                theirs.bind_ortvalue_output(name, values.wrapped(own))
        session.run_with_iobinding(theirs, run_options)
        self.finish(theirs.get_outputs())

    def _made(self) -> list[Any]:
        made = self._results | self.destinations()
        return [made[name] for name in self.outputs if name in made]

    def _known(self, side: str, name: str) -> str:
        if name not in self._names[side]:
            words = f"{name!r} is not an {side}. Bind one of: {', '.join(self._names[side])}."
            raise values.as_theirs(InputError(words))
        return name
