"""Cleaning a model, by the rules that always help. The nodes that remain keep their names."""

import onnx

from collage.graph import limits
from collage.graph.model import Model, has_effects, reads
from collage.graph.operators import record
from collage.optimizer.rewrites.inference import infer_types, name_unknown_sizes
from collage.optimizer.rewrites.rule import Stage, Step, rules, sweep


def clean(model: Model, symbolic: bool = False, only: list[onnx.NodeProto] | None = None) -> None:
    """With `symbolic` the inputs have sizes, and one that is known only later becomes a symbol.

    Nodes that are not in `only` have been through this, and have their types.
    """

    def steps(*stages: Stage) -> list[Step]:
        return [rule(model).attempt for stage in stages for rule in rules(stage)]

    def keep(node: onnx.NodeProto) -> None:
        if symbolic:
            name_unknown_sizes(node, model)
        limits.check_tensors(model.spec(name) for name in node.output if name)
        settings = (name for at in record(node).settings for name in node.input[at : at + 1])
        model.settings.update(name for name in settings if name in model.constants)

    limits.check_tensors(map(model.spec, model.inputs))
    drop_unread(model)
    opening = steps(Stage.OPEN, *[Stage.SPELL] * symbolic)
    each = [*opening, lambda node: infer_types(node, model), *steps(Stage.FOLD), keep]
    sweep(model, model.nodes if only is None else only, each)
    for stage in (Stage.FUSE, Stage.MERGE):
        drop_unread(model)
        for rule in rules(stage):
            rule(model).apply()


def drop_unread(model: Model) -> None:
    needed = set(model.outputs)
    for node in model.nodes[::-1]:
        if has_effects(node) or not needed.isdisjoint(node.output):
            needed.update(reads(node), model.needs(node))
        else:
            model.replace(node)
    model.constants = {name: array for name, array in model.constants.items() if name in needed}
    model.symbols[:] = [
        s for s in model.symbols if s.anchor in model.inputs or s.given or model.producer(s.anchor)
    ]
