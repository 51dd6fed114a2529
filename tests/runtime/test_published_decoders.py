"""Decoders as they are published and called: full-length caches, chosen tables, and drafts."""

import runpy

import numpy as np
import onnx
import pytest
from decoders import DIMS, Conversation, angles, fused, grouped
from models import assert_same, expected, normal, placed
from places import ROOT

import collage

OWN = {"backends": "tvm-tiled", "target": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def module():
    return collage.optimize(grouped(), dims=DIMS, **OWN)


@pytest.mark.parametrize("bound", [False, True])
def test_a_cache_of_full_length_has_only_its_first_rows_in_use(module, bound):
    talk, length = Conversation(grouped()), 0
    buffers = {f"past_{n}": normal(1, 2, 64, 16) for n in "kv"}
    for count in (7, 1, 1, 1):
        step, length = talk.step(count), length + count
        want = talk.follow(expected(talk.model, talk.call(step)))
        into = {f"present_{n}": buffers[f"past_{n}"] for n in "kv"} if bound else {}
        got = module.run(step | buffers, into=into)
        buffers = {f"past_{n}": got.pop(f"present_{n}") for n in "kv"}
        assert_same(got, want)
        assert {array.shape for array in buffers.values()} == {(1, 2, 64, 16)}
        assert_same({name: array[:, :, :length] for name, array in buffers.items()}, talk.past)
    assert module.stats["fallback_calls"] == 0


def test_a_stream_changes_its_rotary_tables_at_a_length():
    model = grouped()
    short, long = angles(100, 8), {name: a[::2] for name, a in angles(200, 8).items()}
    tables = {f"{k}_{n}": a for k, own in (("s", short), ("l", long)) for n, a in own.items()}
    arms = [
        f"{k} () => (float[100,8] {k}c, float[100,8] {k}s) "
        f"{{ {k}c = Identity({k}_cos)  {k}s = Identity({k}_sin) }}"
        for k in "ls"
    ]
    choice = fused(
        f"""g (int64 t) => (cos, sin) {{ far = Greater(t, limit)
        cos, sin = If(far)<then_branch={arms[0]}, else_branch={arms[1]}> }}""",
        limit=np.int64(8),
        **tables,
    ).graph
    weights = [own for own in model.graph.initializer if own.name not in ("cos", "sin")]
    nodes = [*model.graph.node[:-3], *choice.node, *model.graph.node[-3:]]
    edges = model.graph.input, model.graph.output
    graph = onnx.helper.make_graph(nodes, "g", *edges, [*weights, *choice.initializer])
    model = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=10)
    module, talk = collage.optimize(model, dims=DIMS, **OWN), Conversation(model)
    assert set(placed(module).values()) <= {"tvm", "tvm-tiled"}
    stream = module.stream()
    for count in (7, 1, 1, 1):
        step = talk.step(count)
        assert_same(stream.run(step), talk.follow(expected(model, talk.call(step))))


@pytest.mark.parametrize("seed", range(4))
def test_the_drafting_example_gives_the_greedy_answer_in_fewer_steps(module, seed):
    greedy = runpy.run_path(ROOT / "examples" / "draft.py")["greedy"]
    prompt = np.random.default_rng(seed).integers(3, size=18).tolist()
    talk, new, want = Conversation(grouped()), prompt, []
    for _ in range(50):
        step = talk.step(len(new)) | {"input_ids": np.array([new])}
        new = [int(talk.follow(expected(talk.model, talk.call(step)))["logits"][0, -1].argmax())]
        want += new
    before = module.stats["calls"]
    assert list(greedy(module, prompt, 50)) == want
    assert module.stats["calls"] - before < 50
