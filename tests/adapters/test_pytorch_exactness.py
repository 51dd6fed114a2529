"""`torch.compile(backend="collage")` does what eager PyTorch does on calls that it never saw."""

import copy
import math
import warnings

import pytest
from pytorch_support import compiler, same, stays, torch  # noqa: F401 - `compiler` is a fixture

import collage

nn, F = torch.nn, torch.nn.functional


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, slope):
        return -slope


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(context, slope):
        return slope * (context.saved_tensors[0] > 1)


@torch.compiler.allow_in_graph
def hidden_from_dynamo(x):
    return Reversed.apply(x) * 3


@pytest.mark.slow
def test_gradients_follow_custom_functions_modes_and_detaching(compiled):
    def function(x, unused):
        with torch.no_grad():
            constant = x * 3
            with torch.enable_grad():
                live = x * 5
        return (
            Reversed.apply(x) * 2,
            StraightThrough.apply(x * 1.25),
            hidden_from_dynamo(x),
            x + constant,
            live + x.detach() * x,
            (x * 7).view(2, 1),
            constant,
            unused.detach() + 1,
        )

    x, unused = (torch.tensor([0.5, 2.0], requires_grad=True) for _ in range(2))
    results, wanted = compiled(function)(x, unused), function(x, unused)
    same(results, wanted)
    assert [result.requires_grad for result in results] == [True] * 6 + [False] * 2
    results[5].add_(1)
    slopes = [torch.autograd.grad(r.sum(), x, retain_graph=True)[0].tolist() for r in results[:6]]
    assert slopes == [[-2, -2], [0, 1.25], [-3, -3], [1, 1], [5.5, 7], [7, 7]]
    sum(result.sum() for result in results).backward()
    assert unused.grad is None
    assert compiled.calls == [2]


def test_second_gradients_and_arguments_that_are_overwritten_afterwards(compiled):
    def function(x, shift):
        return x * x * x + shift

    x, shift, seen = torch.tensor([2.0], requires_grad=True), torch.ones(1), []
    x.register_hook(lambda slope: seen.append(slope.item()))
    y = compiled(function)(x, shift)
    shift += 1
    (first,) = torch.autograd.grad(y, x, create_graph=True)
    (second,) = torch.autograd.grad(first * 2, x)
    assert (y.item(), first.item(), second.item(), seen) == (9, 12, 24, [12, 24])
    assert len(compiled.built) == 1


@pytest.mark.slow
def test_hooks_on_tensors_and_on_layers_act_once(compiled):
    class Hooked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)
            self.layer.register_forward_hook(lambda layer, given, result: result + 1)
            self.layer.register_full_backward_hook(lambda layer, slopes, _: (slopes[0] * 5,))

        def forward(self, x):
            h = self.layer(x) * 2
            h.register_hook(lambda slope: slope.clamp(max=0.5))
            return h * 3

    warnings.filterwarnings("ignore", "Part of the model")  # it depends on PyTorch's version
    eager, found = Hooked(), []
    for model, wrap in ((copy.deepcopy(eager), compiled), (eager, lambda model: model)):
        x = torch.ones(1, 2, requires_grad=True)
        model.layer.weight.register_hook(lambda slope: slope + 1)
        (y := wrap(model)(x)).sum().backward()
        found.append((y, x.grad, model.layer.weight.grad))
    same(*found)


def test_the_gradient_of_an_output_that_another_follows_from(compiled):
    weight = nn.Parameter(torch.ones(2))

    def function(x):
        h = x * weight
        return h, h * 3

    fast = compiled(function)
    sum(fast(torch.ones(2))).sum().backward()
    assert weight.grad.tolist() == [4, 4] and len(compiled.built) == 1
    for watch in (torch.Tensor.retain_grad, lambda h: h.register_hook(print)):
        h, y = fast(torch.ones(2))
        watch(h)
        with pytest.raises(collage.UsageError, match="requires_grad_"):
            y.sum().backward()
    with stays("follows from another"):
        h, y = fast(torch.ones(2, requires_grad=True))
    assert torch.autograd.grad(y.sum(), h)[0].tolist() == [3, 3]


def test_a_view_with_its_own_backward_keeps_it(compiled):
    x = torch.ones(2, requires_grad=True)
    with stays("is a view"):
        compiled(lambda x: Reversed.apply(x))(x).sum().backward()
    assert x.grad.tolist() == [-1, -1]


def test_gradients_that_are_enabled_inside_and_writes_that_have_them(compiled):
    def function(x, total, count):
        count += 1
        with torch.enable_grad():
            total += x * count

    x, total, count = torch.ones(2, requires_grad=True), torch.zeros(2), torch.ones(2)
    with torch.no_grad():
        compiled(function)(x, total, count)
    total.sum().backward()
    assert x.grad.tolist() == total.tolist() == count.tolist() == [2, 2]
    assert not count.requires_grad and len(compiled.built) == 1


def test_a_mode_that_the_function_leaves_changed_is_changed(compiled):
    def function(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad(), stays("modes changed"):
        compiled(function)(torch.ones(2))
        assert not torch.is_grad_enabled()


def test_forward_mode_gradients_are_kept(compiled):
    dual = torch.autograd.forward_ad
    with dual.dual_level(), stays("forward-mode"):
        y = compiled(lambda x: x * 3)(dual.make_dual(torch.ones(2), torch.ones(2)))
        assert dual.unpack_dual(y).tangent.tolist() == [3, 3]


def test_autocast_applies_where_it_does_in_eager_and_to_the_backward_pass(compiled):
    def function(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        return exact, x @ x.detach()

    x = torch.randn(4, 4, requires_grad=True)
    with torch.autocast("cpu"), stays("NumPy type"):
        both = compiled(function)(x), function(x)
    same(*((*results, *torch.autograd.grad(sum(results).sum(), x)) for results in both))
    assert compiled.calls == [2]


def test_writes_to_arguments_that_overlap_on_a_later_call(compiled):
    def function(a, b):
        a += 1
        return b * 2, a, a[1:]

    fast = compiled(function)
    pairs = [
        (lambda x: (x[:3], x[3:]), False),
        (lambda x: (x[:3], x[1:4]), True),
        (lambda x: (x[2:5], x[:3]), True),
        (lambda x: (x[:3], torch.from_numpy(x.numpy()[2:5])), True),
        (lambda x: (x[3:], x[:3]), False),
    ]
    with stays("shares memory"):
        for pair, _ in pairs:
            ours, theirs = torch.arange(6.0), torch.arange(6.0)
            a, b = pair(ours)
            results = fast(a, b)
            same((results, ours), (function(*pair(theirs)), theirs))
            assert results[1] is a and results[2].data_ptr() == a[1:].data_ptr()
    assert compiled.calls == [1 + sum(not o for _, o in pairs)]


@pytest.mark.parametrize(
    "function", [lambda x: x.data.mul_(2) + x, lambda x: x.as_strided((2,), (1,), 0) + 1]
)
def test_reaching_memory_directly_stays_in_pytorch(compiled, function):
    fast = compiled(function)
    with stays("memory"):
        for make in (torch.zeros, torch.arange):
            ours, theirs = (make(6, dtype=torch.float32) for _ in range(2))
            same((fast(ours[2:4]), ours), (function(theirs[2:4]), theirs))


HARD = [0.0, 1e-30, 1e-9, 1e-5, 0.06, 0.1, 1.0, 3.0, 12.0, 20.0, 80.0, 200.0, 1e4, math.inf]
HARD = torch.tensor([*HARD, *(-value for value in HARD), math.nan])


def pairs_of(values):
    return torch.cartesian_prod(values, values).T.contiguous()


def tails(a, b):
    rows = torch.stack([a, b], 1)
    return {
        "logsigmoid": F.logsigmoid(a),
        "sigmoid": a.sigmoid(),
        "log1p": a.log1p(),
        "expm1": a.expm1(),
        "logaddexp": torch.logaddexp(a, b),
        "logaddexp2": torch.logaddexp2(a, b),
        "logsumexp": rows.logsumexp(1),
        "logit": a.logit(1e-3),
        "xlogy": torch.xlogy(a, b),
        "with logits": F.binary_cross_entropy_with_logits(a, b.gt(0).float(), reduction="none"),
        "sign": a.sign(),
        "remainder": a.clamp(-200, 200) % 0.1,
        "floor": a.clamp(-200, 200) // -0.1,
        "amax": rows.amax(1),
        "argmin": rows.argmin(1),
        "max": tuple(rows.max(1, keepdim=True)),
        "of all": (a.min(), a.argmax()),
    }


@pytest.mark.slow
def test_hard_values_on_a_later_call(compiled):
    fast, hard = compiled(tails), pairs_of(HARD)
    fast(*torch.rand_like(hard) + 0.5)
    torch.testing.assert_close(fast(*hard), tails(*hard), rtol=1e-4, atol=1e-7, equal_nan=True)
    tiny = pairs_of(torch.linspace(1, 2, len(HARD)) * 1e-9)
    for name in ("log1p", "expm1"):
        torch.testing.assert_close(fast(*tiny)[name], tails(*tiny)[name], rtol=1e-5, atol=0)
    assert compiled.calls == [5]


@pytest.mark.slow
def test_large_integers_masked_rows_and_an_addend_that_does_not_count(compiled):
    def function(a, b, q, mask, addend):
        return (
            (torch.div(a, b, rounding_mode="floor"), torch.div(a, b, rounding_mode="trunc")),
            (a // 7, a % -7, 7 % b),
            F.scaled_dot_product_attention(q, q, q, mask),
            F.scaled_dot_product_attention(q, q, q, torch.where(mask, 0, -math.inf)),
            torch.baddbmm(addend, q[0], q[0].mT, beta=0, alpha=0.5),
            torch.ops.aten.elu(q, 1.0, 2.0, 3.0),
        )

    a, b = pairs_of(torch.tensor([1, -3, 7, 2**24 + 1, -(2**53) - 1, 2**62 + 3]))
    fast, q, mask = compiled(function), torch.randn(1, 1, 3, 4), torch.ones(3, 3, dtype=torch.bool)
    fast(a % 5 + 1, b % 5 + 1, q, mask, torch.zeros(1, 3, 3))
    later = a, b, q, mask.tril(-1), torch.full((1, 3, 3), math.nan)
    results, wanted = fast(*later), function(*later)
    torch.testing.assert_close(results[:2], wanted[:2], rtol=0, atol=0)
    same(results[2:], wanted[2:])
    assert compiled.calls == [3]


def test_operators_with_no_exact_form_stay_in_pytorch(compiled):
    def function(a, b):
        special = torch.special
        tails = a.erfc(), special.erfcx(a), special.log_ndtr(a), a.logcumsumexp(0)
        return *tails, torch.atan2(a, b), a.signbit(), torch.heaviside(a, b)

    fast, hard = compiled(function), pairs_of(HARD)
    with stays("no exact ONNX form"):
        fast(*torch.rand_like(hard))
    torch.testing.assert_close(fast(*hard), function(*hard), rtol=0, atol=0, equal_nan=True)
    assert not compiled.built
