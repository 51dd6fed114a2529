"""A loaded program as an executable for Relax's VM, for those who want to run or read it there.

`run` takes the inputs. `main` takes the inputs, the program's packed weights and its cells. Both
return the outputs. The VM calls the module's own kernels, and asks Python for each tensor.
"""

import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from collage.runtime.cpu.memory import with_arrays
from collage.runtime.executor.frame import land
from collage.runtime.ffi import tvm_ffi
from collage.runtime.loading import ContextView, Loaded
from collage.runtime.program import LANDING, Cell
from collage.runtime.sizes import Bounds, evaluate

_OPERAND = "collage.operand"


class _Call:
    """One call's values, each made when the VM first asks for it."""

    def __init__(self, loaded: Loaded, ranges: dict[str, Bounds], given: Sequence[Any]) -> None:
        self._program, device = loaded.code.program, loaded.device
        program, count = self._program, len(self._program.inputs)
        inputs = {spec.name: value for spec, value in zip(program.inputs, given, strict=False)}
        self._sizes = dict.fromkeys(program.symbols, 0)
        self._sizes |= {name: int(inputs[at.input].shape[at.axis]) for name, at in ranges.items()}
        self._weights = given[count : count + len(program.weights)] or loaded.weights
        self._homes = {
            (o.kind, o.index): x for o, x in zip(program.operands, given[:count], strict=False)
        }
        self._device = tvm.runtime.device(device.dlpack_type, device.index)
        view: Any = ContextView(self._sizes) if device.is_host else device
        view.sizes.update(self._sizes)
        bound = {LANDING: land} | {name: each.bind(view) for name, each in loaded.externals.items()}
        self.functions = {n: with_arrays(f) if device.is_host else f for n, f in bound.items()}

    def operand(self, number: int) -> Any:
        operand = self._program.operands[number]
        shape, home = evaluate(operand.shape, self._sizes), (operand.kind, operand.index)
        if operand.kind == "size":
            return shape[0]
        if operand.kind == "weight":
            return self._weights[operand.index]
        if operand.kind == "cell":
            return self._homes.setdefault(home, Cell())
        if home not in self._homes:
            self._homes[home] = tvm.runtime.empty(shape, operand.dtype, self._device)
        reshape = tvm.get_global_func("vm.builtin.reshape")
        return reshape(self._homes[home], tvm_ffi.Shape(shape))


def build(loaded: Loaded, ranges: dict[str, Bounds]) -> Any:
    program, builder = loaded.code.program, relax.ExecBuilder()
    # Only this function is the module's own. The others serve every module, through its result.
    begin = f"collage.begin.{uuid.uuid4().hex}"
    tvm.register_global_func(begin, lambda *given: _Call(loaded, ranges, given))
    tvm.register_global_func(_OPERAND, _Call.operand, override=True)
    for symbol in (served := (LANDING, *loaded.externals)):
        tvm.register_global_func(symbol, _dispatcher(symbol), override=True)
    inputs = len(program.inputs)
    cells = program.cells - sum(spec.opaque for spec in program.inputs)
    for name, count in (("main", inputs + len(program.weights) + cells), ("run", inputs)):
        with builder.function(name, num_inputs=count):
            call, first = builder.r(count), count + 1
            builder.emit_call(begin, [*map(builder.r, range(count))], call)

            def fetch(operands: Sequence[int], call: Any = call, first: int = first) -> list[Any]:
                registers = [builder.r(first + at) for at in range(len(operands))]
                for operand, register in zip(operands, registers, strict=True):
                    builder.emit_call(_OPERAND, [call, builder.imm(operand)], register)
                return registers

            for instruction in program.instructions:
                state = [call] if instruction.symbol in served else []
                builder.emit_call(instruction.symbol, [*state, *fetch(instruction.operands)])
            builder.emit_call("vm.builtin.make_tuple", fetch(program.results), call)
            builder.emit_ret(call)
    executable = builder.get()
    if loaded.library is not None:
        executable.mod.import_module(loaded.library)
    weakref.finalize(executable, tvm_ffi.remove_global_func, begin).atexit = False
    return executable


def _dispatcher(symbol: str) -> Any:
    return lambda call, *operands: call.functions[symbol](*operands)
