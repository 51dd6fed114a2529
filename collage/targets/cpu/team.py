"""What a kernel and the thread pool tell each other, beyond TVM's own call for a parallel loop.

Both calls go through pointers that loading sets, as it sets TVM's. They only steer how work is
divided, so a kernel is still right under a runtime that leaves them null.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

_ANNOUNCE = """
@__collage_announce = weak global ptr null
define void @collage_announce_loop(i64 %iterations) {
  %pool = load ptr, ptr @__collage_announce
  %absent = icmp eq ptr %pool, null
  br i1 %absent, label %done, label %tell
tell:
  call void %pool(i64 %iterations)
  br label %done
done:
  ret void
}
"""
_ASK = """
@__collage_threads = weak global ptr null
define i32 @collage_count_threads() {
  %pool = load ptr, ptr @__collage_threads
  %absent = icmp eq ptr %pool, null
  br i1 %absent, label %alone, label %ask
ask:
  %count = call i32 %pool()
  ret i32 %count
alone:
  ret i32 1
}
"""
_ALONE = "define i32 @collage_count_threads() { ret i32 1 }"


def threads() -> Any:
    """How many threads a parallel loop would get now. Evaluate it once, since it may change."""
    return tirx.call_extern("int32", "collage_count_threads")


def connected(function: Any) -> Any:
    """The function, with each parallel loop announcing its iterations, and `threads` defined."""
    source = _ALONE

    def announced(loop: Any) -> Any:
        nonlocal source
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        source = _ANNOUNCE + _ASK
        call = tirx.call_extern("void", "collage_announce_loop", tirx.Cast("int64", loop.extent))
        return tirx.SeqStmt([tirx.Evaluate(call), loop])

    body = tvm_ffi.structural_map(function.body, (tirx.For, announced))
    return function.with_body(
        tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(source), body)
    )
