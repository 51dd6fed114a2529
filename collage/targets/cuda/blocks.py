"""The plain schedule, which takes any function: a kernel for each of its blocks."""

from typing import Any

from tvm import s_tir, tirx

from collage.runtime.ffi import tvm_ffi
from collage.targets.cuda import loops

_BLOCK = 256  # threads
_ENOUGH_RESULTS = 4096  # to keep a GPU busy with a thread for each
_SHORT = 64  # terms, which one thread adds up as soon as a block could
_LONG = 32768  # terms, which are worth a second launch if there are few results
_FEW_RESULTS, _PARTS = 64, 8192
_SPATIAL, _REDUCED = tirx.IterVar.DataPar, tirx.IterVar.CommReduce


def apply(function: Any, shares_sums: bool = True) -> Any:
    """A block's results go to a thread each. With `shares_sums`, few long ones get many threads."""
    if not isinstance(function.body, s_tir.SBlockRealize):
        return function.with_body(_launched(function.body))
    schedule = s_tir.Schedule(function, error_render_level="none")
    if not _handles(schedule):
        return function.with_body(_launched(function.body.block.body))
    if not (handwritten := has_handwritten(function)):  # which does not declare what it reads
        _inline(schedule)
    for handle in _handles(schedule):
        if schedule.get(handle).writes and not schedule.get_loops(handle):
            schedule.add_unit_loop(handle)
    for handle in _handles(schedule):
        block, outer = schedule.get(handle), schedule.get_loops(handle)
        if not outer or loops.has_threads(schedule.get(outer[0])) or _is_empty(block):
            continue
        results, terms = loops.count(block, _SPATIAL), loops.count(block, _REDUCED)[1]
        if not (shares_sums and terms > _SHORT and results[0] < _ENOUGH_RESULTS):
            _thread_for_each(schedule, handle)
            continue
        if _is_long_sum(block) and not handwritten:  # `rfactor` fails beside a block with no loop
            _, lanes = schedule.split(_fused(schedule, handle)[1], [None, _PARTS])
            _thread_for_each(schedule, schedule.rfactor(lanes, len(block.writes[0].region)))
        _block_for_each(schedule, handle)
    scheduled = schedule.mod["main"]
    body = tvm_ffi.structural_map(scheduled.body, (s_tir.SBlock, _launched_if_handwritten))
    return scheduled.with_body(tvm_ffi.structural_map(body, (tirx.For, _unless_empty)))


def has_handwritten(function: Any) -> bool:
    return any(not block.writes for block in _inner(function))


def has_long_sum(function: Any) -> bool:
    """Whether it has few results of so many terms that one block of threads for each is too few."""
    return any(map(_is_long_sum, _inner(function)))


def may_be_empty(function: Any) -> bool:
    """Whether, at some size, a block has no element or sums no terms."""
    return any(loops.count(block)[0] < 1 for block in _inner(function))


def _is_long_sum(block: Any) -> bool:
    few = loops.count(block, _SPATIAL)[1] <= _FEW_RESULTS
    return few and loops.count(block, _REDUCED)[1] >= _LONG


def _inline(schedule: Any) -> None:
    """Elementwise work joins the block that reads it, unless that would repeat it."""
    for handle in _handles(schedule):
        block, readers = schedule.get(handle), schedule.get_consumers(handle)
        if len(readers) == 1 and loops.count(schedule.get(readers[0])) == loops.count(block):
            try:
                schedule.compute_inline(handle)
            except s_tir.ScheduleError:  # it is a sum, or an output
                continue


def _thread_for_each(schedule: Any, handle: Any) -> None:
    results, terms = _fused(schedule, handle, terms_too=False)
    outer, inner = schedule.split(results, [None, _BLOCK])
    schedule.bind(outer, "blockIdx.x")
    schedule.bind(inner, "threadIdx.x")
    if terms is not None and schedule.get(handle).init is not None:
        schedule.decompose_reduction(handle, terms)  # or a sum of no terms would never be set


def _block_for_each(schedule: Any, handle: Any) -> None:
    results, terms = _fused(schedule, handle)
    steps, threads = schedule.split(terms, [None, _BLOCK])
    schedule.reorder(threads, steps)
    schedule.bind(results, "blockIdx.x")
    schedule.bind(threads, "threadIdx.x")


def _fused(schedule: Any, handle: Any, terms_too: bool = True) -> tuple[Any, Any]:
    """One loop over a block's results, and inside it the first or only loop over its terms."""
    outer, bound = schedule.get_loops(handle), _realized(schedule, handle)
    pairs = zip(bound.block.iter_vars, bound.iter_values, strict=True)
    free = {x for v, value in pairs if v.iter_type == _SPATIAL for x in loops.find(value, tirx.Var)}
    spatial = [loop for loop in outer if schedule.get(loop).loop_var in free]
    others = [loop for loop in outer if loop not in spatial]
    spatial = spatial or [schedule.add_unit_loop(outer[0])]
    schedule.reorder(*spatial, *others)
    if terms_too:
        others = [schedule.fuse(*others)]
    return schedule.fuse(*spatial), others[0] if others else None


def _realized(schedule: Any, handle: Any) -> Any:
    block, every = schedule.get(handle), loops.find(schedule.mod["main"].body, s_tir.SBlockRealize)
    return next(each for each in every if each.block.same_as(block))


def _unless_empty(loop: Any) -> Any:
    """TVM would launch a grid of size 0 as size 1."""
    if not loops.axis(loop).startswith("blockIdx") or isinstance(loop.extent, tirx.IntImm):
        return loop
    return tirx.IfThenElse(loop.extent > 0, loop, None)


def _launched_if_handwritten(block: Any) -> Any:
    if block.writes or block.iter_vars or block.name_hint == "root":
        return block
    body = _launched(block.body)
    parts = block.alloc_buffers, block.match_buffers, block.annotations
    return s_tir.SBlock([], block.reads, [], block.name_hint, body, None, *parts)


def _launched(statement: Any) -> Any:
    """Handwritten loops as kernels. Those that say that they are parallel get a thread a step."""
    if loops.has_threads(statement):
        return statement
    if isinstance(statement, tirx.AttrStmt) and statement.attr_key == "pragma_scope":
        return _launched(statement.body)
    if isinstance(statement, tirx.SeqStmt) and all(isinstance(s, tirx.For) for s in statement.seq):
        return tirx.SeqStmt([_launched(part) for part in statement.seq])
    if not isinstance(statement, tirx.For) or statement.kind != tirx.ForKind.PARALLEL:
        return _bound(tirx.Var("only", "int32"), 1, "blockIdx.x", statement)
    variable, extent = statement.loop_var, statement.extent
    block, thread = (tirx.Var(name, variable.ty) for name in ("block", "thread"))
    step = block * _BLOCK + thread
    body = tvm_ffi.structural_map(
        statement.body, (tirx.Var, lambda v: statement.min + step if v.same_as(variable) else v)
    )
    body = _bound(thread, _BLOCK, "threadIdx.x", tirx.IfThenElse(step < extent, body, None))
    return _bound(block, (extent + (_BLOCK - 1)) // _BLOCK, "blockIdx.x", body)


def _bound(variable: Any, extent: Any, axis: str, body: Any) -> Any:
    zero, thread = variable * 0, tirx.IterVar(None, variable, tirx.IterVar.ThreadIndex, axis)
    return tirx.For(variable, zero, zero + extent, tirx.ForKind.THREAD_BINDING, body, thread)


def _handles(schedule: Any) -> list[Any]:
    return list(schedule.get_child_blocks(schedule.get_sblock("root")))


def _inner(function: Any) -> list[Any]:
    return [b for b in loops.find(function.body, s_tir.SBlock) if b.name_hint != "root"]


def _is_empty(block: Any) -> bool:
    """Whether it has no element. It must get no grid: TVM launches one of size 0 as size 1."""
    return any(
        v.iter_type == _SPATIAL and not loops.bounds(v.dom.extent)[1] for v in block.iter_vars
    )
