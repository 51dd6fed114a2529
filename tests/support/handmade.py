"""Modules with instructions that are written by hand, for testing what runs them."""

import tempfile
from dataclasses import replace
from pathlib import Path

from collage.runtime.program import Instruction
from collage.targets import toolchain

KERNEL = """
#include <tvm/ffi/c_api.h>
#define TENSOR(at) (*static_cast<DLTensor*>(arguments[at].v_ptr))
#define DATA(type, at) static_cast<type*>(TENSOR(at).data)
extern "C" int __tvm_ffi_%s(void*, const TVMFFIAny* arguments, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = [&]() -> int64_t { %s }();
  return 0;
}"""


def compiled(**bodies):
    """An object file for each kernel, given as the C++ statements that return its integer."""
    with tempfile.TemporaryDirectory() as folder:
        for name, body in bodies.items():
            Path(folder, f"{name}.cc").write_text(KERNEL % (name, body))
        return {name: toolchain.compile_source(Path(folder, f"{name}.cc")) for name in bodies}


def linked(objects):
    with tempfile.TemporaryDirectory() as folder:
        return toolchain.link(list(objects.values()), Path(folder))


def with_guard(contents, condition):
    """Its programs end by spoiling the first output, and failing a guard, if `condition` holds."""
    body = f"return ({condition}) && (*DATA(float, 1) = 1e9);"
    objects = dict(contents.objects) | compiled(guard=body)
    library = linked(objects)

    def guarded(program):
        guard = Instruction("guard", (0, program.results[0]), "guard")
        return replace(program, library=library, instructions=(*program.instructions, guard))

    return replace(contents.with_programs(map(guarded, contents.every_program)), objects=objects)
