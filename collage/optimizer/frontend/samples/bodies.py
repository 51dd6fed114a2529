"""The values that flow into the body of a loop or a branch, on which it is measured and checked."""

from collections.abc import Sequence

import numpy as np
import onnx

from collage.graph.control import Body, Turns
from collage.graph.model import Model
from collage.graph.sizes import over
from collage.optimizer.accuracy.provoked import provoked
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.runtime.spec import Arrays

_TURNS = 4  # by which what a loop carries is no longer blank


def find(model: Model, node: onnx.NodeProto, points: Sequence[Arrays]) -> None:
    """Give each body its `samples`. A branch gets them even where it is not the one taken."""
    control = model.control[node.name]
    made = {*model.inputs, *(name for each in model.nodes for name in each.output)}
    names = [name for body in control.bodies for name in body.model.inputs if name in made]
    names = [name for name in (*names, *model.needs(node)) if name not in node.output]
    for body in control.bodies:
        body.samples.clear()
    for each in filter(None, [model, provoked(model)]):
        for point, values in enumerate(OnnxRuntimeReference(each, 0).attempts(points, names)):
            for body in control.bodies if isinstance(values, dict) else ():
                if point in body.samples and all(
                    np.size(body.samples[point][n]) for n in body.captured
                ):
                    continue
                call = {name: values[name] for name in body.model.inputs if name in values}
                if isinstance(control, Turns):
                    if turns := _turns(model, node, control, call, values):
                        body.samples[point] = turns[-1]
                elif OnnxRuntimeReference(body.model, 0).runs([call])[0]:
                    body.samples[point] = call


def _turns(
    model: Model, node: onnx.NodeProto, loop: Turns, call: Arrays, values: Arrays
) -> list[Arrays]:
    """The body's inputs on its first few turns."""
    at = {s: np.shape(values[s.anchor])[s.axis] for s in model.symbols if s.anchor in values}

    def value(name: str) -> np.ndarray:
        if (array := model.sized.get(name)) is None:
            return np.asarray(values[name])
        return np.array([over(n, at) for n in array.flat], model.spec(name).dtype).reshape(
            array.shape
        )

    if isinstance(loop.most, str):
        most = value(loop.most).item() if loop.most else _TURNS
    else:
        most = over(loop.most, at).item()
    body: Body = loop.bodies[0]
    calls, ran = list[Arrays](), 0
    results = OnnxRuntimeReference(body.model, 0).attempts(calls, body.model.outputs)
    again, carried = True, list(map(value, loop.starts))
    while again and ran < min(most, _TURNS):
        state = dict(zip(node.output, carried[: len(loop.starts)], strict=False))
        calls.append(call | state | {loop.turn.anchor: np.zeros((ran, 0), bool)})
        if not isinstance(result := next(results), dict):
            break
        (again, *carried), ran = (result[name] for name in body.model.outputs), ran + 1
    return calls[:ran]
