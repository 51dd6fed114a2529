"""`torch.compile(backend="collage")`."""

import copy

import pytest
from models import python
from pytorch_support import compiler, same, stays, torch  # noqa: F401 - `compiler` is a fixture

import collage

nn = torch.nn


def convolutional():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8 * 6 * 6, 5))


@torch.no_grad()
@pytest.mark.slow
def test_each_shape_and_type_is_traced_once(compiled):
    model = convolutional().eval()
    fast = compiled(model)
    for batch in (2, 3, 2, 3, 3):
        x = torch.randn(batch, 3, 8, 8)
        same(fast(x), model(x))
    assert compiled.calls == [3, 4]
    assert [[spec.shape[0] for spec in module.inputs] for module in compiled.built] == [[2], [3]]
    earlier = fast(x)
    fast(2 * x)
    same(earlier, model(x))


@pytest.mark.slow
def test_a_decorator_in_a_new_process_finds_the_module_on_disk(tmp_path):
    (tmp_path / "script.py").write_text(
        """
import sys, torch

@torch.compile(backend="collage", options={"backends": "tvm", "search": "op", "cache_dir": "."})
def f(x, y):
    return (x @ y).tanh()

x = torch.arange(12.0).reshape(3, 4) / 20
torch.testing.assert_close(f(x, x.T), (x @ x.T).tanh())
print("tvm" in sys.modules)
"""
    )
    for optimizes in ("True", "False"):
        done = python("script.py", cwd=tmp_path)
        assert (done.stdout.strip(), done.stderr) == (optimizes, "")


def mapped(model, path):
    """As `from_pretrained` leaves it: each weight a part of the file, mapped into memory."""
    torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, mmap=True), assign=True)


UPDATES = {
    "in place": lambda model, view: model.weight.mul_(2),
    "through data": lambda model, view: model.weight.data[3].add_(1),
    "a new storage": lambda model, view: setattr(model.weight, "data", model.weight + 1),
    "a new parameter": lambda model, view: setattr(model, "weight", nn.Parameter(model.weight / 2)),
    "a state dict": lambda model, view: model.load_state_dict(nn.Linear(128, 128).state_dict()),
    "through NumPy": lambda model, view: model.weight.detach().numpy().fill(0.5),
    "an earlier NumPy view": lambda model, view: view.fill(0.5),
}


@torch.no_grad()
@pytest.mark.parametrize("from_file", [False, True])
def test_no_kind_of_update_is_missed(tmp_path, from_file):
    from collage.adapters.pytorch.weights import contents

    for number, (name, update) in enumerate(UPDATES.items()):
        model = nn.Linear(128, 128)
        if from_file:
            mapped(model, tmp_path / str(number))
        view = model.weight.detach().numpy() if "earlier" in name else None
        before = contents(model.weight)
        model(torch.ones(128))
        assert contents(model.weight) == before, name
        update(model, view)
        assert contents(model.weight) != before, name


@torch.no_grad()
def test_updated_weights_are_served_and_restless_ones_become_inputs(compiled):
    model, x = nn.Linear(16, 8), torch.randn(2, 16)
    twin = copy.deepcopy(model)
    twin.bias.add_(1)
    fast = compiled(model)
    for _ in range(6):
        same(fast(x), model(x))
        model.weight.data.mul_(1.5)
    assert [len(module.inputs) for module in compiled.built] == [1, 1, 2]
    same(compiled(twin)(x), twin(x))
    same(fast(x), model(x))


def test_training_has_eagers_gradients_statistics_and_random_numbers(compiled):
    model, x = convolutional(), torch.randn(4, 3, 8, 8)
    eager = copy.deepcopy(model)
    with stays("random numbers"):
        for network in (compiled(model), eager):
            torch.manual_seed(1)
            for _ in range(2):
                network(x).square().sum().backward()
    same(model.state_dict(), eager.state_dict())
    same(*([p.grad for p in network.parameters()] for network in (model, eager)))


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: torch.linalg.eigvalsh(x @ x.T),
        lambda x: torch.fft.rfft(x).abs(),
        lambda x: x.to(torch.bfloat16).float(),
    ],
)
def test_what_cannot_be_placed_runs_in_pytorch_with_one_warning(compiled, middle):
    def function(x):
        return middle(x + x).sin()

    fast, x = compiled(function), torch.randn(4, 6) / 4
    with stays("(ONNX form|NumPy type)"):
        for _ in range(2):
            same(fast(x), function(x))
    assert compiled.calls == [3, 3]


def test_views_strides_and_writes_to_arguments_are_eagers(compiled):
    def function(x, total):
        total += x.sum()
        y = x.T * 2
        return x[1], y, y.T

    x, total = torch.randn(3, 4), torch.zeros(())
    got = compiled(function)(x, total)
    same(got, function(x, torch.zeros(())))
    same(total, x.sum())
    assert (got[0].data_ptr(), got[1].data_ptr()) == (x[1].data_ptr(), got[2].data_ptr())


@pytest.mark.slow
@torch.no_grad()
def test_a_transformer_is_one_module_with_fused_attention(compiled):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 50}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model, tokens = transformers.BertModel(config).eval(), torch.randint(50, (2, 12))
    fast = compiled(model, backends="tvm-tiled")
    for length in (12, 7):
        mask = (torch.arange(12) < length).long().repeat(2, 1)
        same(*(dict(f(tokens, attention_mask=mask)) for f in (fast, model)))
    (module,) = compiled.built
    offered = [c for group in module.report["groups"] for c in (group, *group["alternatives"])]
    assert any("attention" in candidate["pattern"] for candidate in offered)
    with pytest.raises(collage.InputError, match="table of"):
        fast(tokens + 50, attention_mask=mask)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backends": "tvm-tilde"}, "Unknown backend"), ({"dims": {}}, "does not take the option")],
)
def test_a_wrong_option_is_an_error(compiled, options, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(2))
