"""Placed training steps, beside PyTorch's."""

import itertools

import numpy as np
import pytest
from functions import build
from models import failures, normal
from tvm import relax

import collage

torch = pytest.importorskip("torch")
op, nn, F = relax.op, relax.op.nn, torch.nn.functional
QUICK = {"target": "cpu", "search": "op"}


def labels(count, classes):
    return np.random.default_rng(count).integers(classes, size=count)


def weights(**shapes):
    scales = {n: (s[0] if len(s) < 3 else np.prod(s[1:])) ** -0.5 for n, s in shapes.items()}
    return {name: normal(*shape) * np.float32(scales[name]) for name, shape in shapes.items()}


def classified(scores, y):
    return nn.nll_loss(nn.log_softmax(scores), y)


def mlp():
    def ours(x, y, w1, b1, gain, w2, b2):
        hidden = nn.layer_norm(nn.gelu(op.matmul(x, w1) + b1), gain, b1, -1)
        return classified(op.matmul(nn.relu(hidden), w2) + b2, y)

    def theirs(relu, x, y, w1, b1, gain, w2, b2):
        hidden = F.layer_norm(F.gelu(x @ w1 + b1), (48,), gain, b1)
        return F.cross_entropy(relu(hidden) @ w2 + b2, y)

    parameters = weights(w1=(20, 48), b1=(48,), gain=(48,), w2=(48, 5), b2=(5,))
    return ours, theirs, {"x": normal(32, 20), "y": labels(32, 5)}, parameters


def convolutional():
    def ours(x, y, k1, b1, k2, w):
        x = nn.conv2d(x, k1, padding=1) + op.reshape(b1, (8, 1, 1))
        x = nn.relu(nn.conv2d(nn.max_pool2d(nn.relu(x), 2, 2), k2, 2, 1))
        return classified(op.matmul(nn.batch_flatten(nn.avg_pool2d(x, 2, 1)), w), y)

    def theirs(relu, x, y, k1, b1, k2, w):
        x = relu(F.conv2d(F.max_pool2d(relu(F.conv2d(x, k1, b1, 1, 1)), 2), k2, None, 2, 1))
        return F.cross_entropy(F.avg_pool2d(x, 2, 1).flatten(1) @ w, y)

    parameters = weights(k1=(8, 3, 3, 3), b1=(8,), k2=(6, 8, 3, 3), w=(24, 4))
    return ours, theirs, {"x": normal(8, 3, 12, 12), "y": labels(8, 4)}, parameters


def gcn():
    """`workload:gcn`, with a loss."""
    nodes, edges = 2708, 13264

    def ours(x, y, sources, targets, scales, w1, b1, w2, b2):
        def layer(x, w, b, width):
            messages = op.take(op.matmul(x, w), sources, 0) * op.reshape(scales, (edges, 1))
            places = op.broadcast_to(op.reshape(targets, (edges, 1)), (edges, width))
            zeros = op.zeros((nodes, width), "float32")
            return op.scatter_elements(zeros, places, messages, 0, "add") + b

        return classified(layer(nn.relu(layer(x, w1, b1, 16)), w2, b2, 7), y)

    def theirs(relu, x, y, sources, targets, scales, w1, b1, w2, b2):
        def layer(x, w, b):
            messages = (x @ w)[sources] * scales[:, None]
            return x.new_zeros(nodes, len(b)).index_add(0, targets, messages) + b

        return F.cross_entropy(layer(relu(layer(x, w1, b1)), w2, b2), y)

    sources, targets = np.random.default_rng(0).integers(nodes, size=(2, edges))
    batch = {"x": normal(nodes, 1433), "y": labels(nodes, 7), "sources": sources}
    batch |= {"targets": targets, "scales": abs(normal(edges)) / 4}
    return ours, theirs, batch, weights(w1=(1433, 16), b1=(16,), w2=(16, 7), b2=(7,))


def errors(ours, theirs, batch, parameters):
    """The largest relative error of the loss and the gradients, against each of PyTorch's.

    A ReLU within rounding of zero is on or off by the order of a sum, and both are right. So after
    PyTorch's own gradient come those with a few such units the other way.
    """
    near, flips = [], ()

    def relu(x):
        on, layer = x > 0, next(layers)
        if not flips:
            near.extend((layer, tuple(place)) for place in (x.abs() < 1e-5).nonzero().tolist())
        for place in (place for own, place in flips if own == layer):
            on[place] = not on[place]
        return x * on

    for count in range(4):
        for flips in itertools.combinations(list(near), count):  # noqa: B007
            layers = itertools.count()
            tensors = {n: torch.tensor(a, requires_grad=True) for n, a in parameters.items()}
            loss = theirs(relu, *map(torch.from_numpy, batch.values()), **tensors)
            loss.backward()
            pairs = [(ours[1][name], tensor.grad.numpy()) for name, tensor in tensors.items()]
            pairs.append((ours[0], loss.item()))
            yield np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs])


@pytest.mark.parametrize("network", [mlp, convolutional, gcn])
@pytest.mark.slow
def test_fifty_steps_have_pytorchs_gradients_and_a_falling_loss(network):
    ours, theirs, batch, parameters = network()
    trainer = collage.Trainer(build(ours, **batch, **parameters), parameters, inputs=batch, **QUICK)
    # A gradient compares values, so it can see OpenVINO lose a NaN, which is then rejected.
    found = {
        (row["backend"], row["reason"].rpartition(", ")[2]) for row in failures(trainer.module)
    }
    assert found <= {("openvino", "when it is given NaN")}
    losses = []
    for _ in range(50):
        ours = trainer.gradients(batch)
        assert any(error <= 1e-4 for error in errors(ours, theirs, batch, parameters))
        losses.append(trainer.step(batch, learning_rate=0.2))
    assert losses[-1] < 0.97 * losses[0]
    assert losses[-1] < losses[25] < losses[0]


def test_a_sample_on_a_kink_does_not_fail_the_check():
    def body(x, w):
        return op.sum(nn.relu(op.matmul(x, w)))

    half = normal(32, 200)
    x, w = np.concatenate([half, -half], 1), np.tile(normal(200, 16), (2, 1))  # the sums cancel
    trainer = collage.Trainer(
        build(body, x=x, w=w), {"w": w}, backends="tvm-tiled", inputs={"x": x}, **QUICK
    )
    assert trainer.module.report["tolerance"]["groups_rtol"] == 1e-4


def twice(x, a, b):
    return op.sum(op.square(op.matmul(op.tanh(op.matmul(x, a)), b)))


@pytest.mark.slow
def test_parameters_are_one_only_if_they_are_the_same_storage():
    x, start = normal(4, 6), normal(6, 6) / 4
    function = build(twice, x=x, a=start, b=start)
    apart = collage.Trainer(function, {"a": start.copy(), "b": start.copy()}, **QUICK)
    shared = torch.tensor(start)
    tied = collage.Trainer(function, {"b": shared, "a": shared.numpy()}, **QUICK)
    assert [spec.name for spec in apart.module.outputs] == ["loss", "a.grad", "b.grad"]
    assert [spec.name for spec in tied.module.inputs] == ["x", "b"]
    slopes = apart.gradients({"x": x})[1]
    for trainer in (apart, tied):
        trainer.step({"x": x}, 0.01)
    assert np.abs(apart.parameters["a"] - apart.parameters["b"]).max() > 1e-3
    np.testing.assert_allclose(shared, start - 0.01 * (slopes["a"] + slopes["b"]), atol=1e-6)


def test_tvms_own_rules_are_left_as_they_were():
    function = build(lambda a: op.sum(op.erf(a)), a=normal(3))
    collage.Trainer(function, {"a": normal(3)}, backends="tvm", **QUICK)
    with pytest.raises(Exception, match="erf"):
        relax.transform.Gradient("main")(function)


@pytest.mark.parametrize(
    ("body", "parameters", "message"),
    [
        (op.sum, {"w": normal(3)}, "no parameter 'w'. Choose from: a"),
        (op.sum, {"a": normal(4)}, r"\[4\], but the model takes \[3\]"),
        (op.sum, {"a": [1.0, 2.0, 3.0]}, "is no array"),
        (op.sum, {}, "dict of arrays"),
        (op.exp, {"a": normal(3)}, "return the loss"),
        (lambda a: op.sum(op.acos(a)), {"a": normal(3)}, "cannot differentiate.*acos"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_the_fix(body, parameters, message):
    with pytest.raises(collage.UsageError, match=message):
        collage.Trainer(build(body, a=normal(3)), parameters, **QUICK)
