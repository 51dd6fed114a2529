"""cuDNN's attention over lengths that vary: its plans, and what it is not offered."""

import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import decoders
import onnxruntime
from gpu_support import counts, largest_first, python

import collage
from collage.runtime.module import RuntimeModule
from scripts.gpu.cases import Sketch
from scripts.gpu.modules import workshop


@pytest.mark.slow
@pytest.mark.standins
def test_fifty_tokens_of_a_decoder_make_three_plans_and_copy_no_cache_to_the_host():
    """One for the prompt, and one each for a token over up to 64 keys and up to 128."""
    model, options = decoders.concatenating(), {"search": "op", "race": False, "precision": "fp16"}
    built = collage.optimize(model, backends="cudnn", dims="seq=1..20 past=0..70", **options)
    assert "attention" in " ".join(group["pattern"] for group in built.report["groups"])
    reference = onnxruntime.InferenceSession(model.SerializeToString())
    module, talk, edges = collage.Module(built.contents), decoders.Conversation(model), 0
    stream, before = module.stream(), counts("plans", "bytes copied")
    for tokens in (17, *[1] * 50):
        results = reference.run(None, talk.call(step := talk.step(tokens)))
        wanted = talk.follow(dict(zip(("logits", "present_k", "present_v"), results, strict=True)))
        np.testing.assert_allclose(stream.run(step)["logits"], wanted["logits"], atol=5e-3)
        edges += step["input_ids"].nbytes + wanted["logits"].nbytes
    tables = 16 * (65 + 65 + 129)  # each plan's lengths
    assert list(counts("plans", "bytes copied") - before) == [3, edges + tables]
    assert not module.stats["fallback_calls"]


def attention(queries, keys):
    s = Sketch()
    query, key = s.x(2, 2, queries, 8), s.op("Transpose", s.x(2, 2, keys, 8), perm=[0, 1, 3, 2])
    scores = s.op("Add", s.op("MatMul", query, key), s.x(2, 1, queries, keys))
    s.op("MatMul", s.op("Softmax", scores), s.x(2, 2, keys, 8))
    return s.model()


@pytest.mark.slow
@pytest.mark.standins
def test_padding_never_reaches_an_answer():
    """Not after a longer call that held NaN, nor where a whole row is masked, nor with none."""
    model = attention("m", "m")
    with workshop(model, ["cudnn"], precision="fp16", dims={"m": "1..70"}) as shop:
        module = RuntimeModule(shop.whole("", largest_first(shop, ["cudnn"])).contents)
    reference, rng = (
        onnxruntime.InferenceSession(model.SerializeToString()),
        np.random.default_rng(0),
    )
    for length in (60, 5, 1, 64, 65, 5, 5):
        call = {f"x{n}": rng.standard_normal((2, 2, length, 8), "f") for n in (0, 1, 3)}
        call["x2"] = np.zeros((2, 1, length, length), "f")
        call["x2"][1, 0, 0] = -1000
        if length == 60:
            module.run(call | {"x3": call["x3"] * np.nan})
        (result,) = module.run(call).values()
        np.testing.assert_allclose(result, reference.run(None, call)[0], atol=2e-2)


@pytest.mark.standins
@pytest.mark.parametrize(
    ("queries", "keys", "one_query", "refusal"),
    [(3, 1, True, "row of K"), ("m", "m", True, None), ("m", "m", False, "row of Q")],
)
def test_it_is_offered_only_the_lengths_that_it_says_it_takes(queries, keys, one_query, refusal):
    import standin

    worker = SimpleNamespace(call=lambda job, *question, timeout: job(*question))
    cache = SimpleNamespace(artifact=lambda _: None, store_artifact=lambda *_: None)
    dims = {"m": "1..9"} if keys == "m" else {}
    standin.put("no plan for one query", not one_query)
    try:
        with workshop(attention(queries, keys), ["cudnn"], precision="fp16", dims=dims) as shop:
            backend = shop.catalog.backend("cudnn")
            backend.prepare(shop.catalog, SimpleNamespace(worker=worker, cache=cache), shop.options)
            offered = {candidate.match.pattern for candidate in shop.candidates("cudnn")}
            reasons = " ".join(shop.catalog.offers["cudnn"].refusals.values())
    finally:
        standin.put("no plan for one query", 0)
    assert ("attention_core" in offered) == (refusal is None) and (refusal or "") in reasons


_PLANNING = """
import sys
from collage.runtime.cuda.api import Gpu
from collage.runtime.externals import cudnn_graph
from scripts.gpu import offline
description = eval(sys.argv[1])
graph, _ = cudnn_graph.build(description, **offline._described(Gpu("H100", (9, 0), 0)))
assert graph._lowered_graph is not None, "it must have been validated by cuDNN itself"
from cudnn.engines import manifest
print(*(name in sys.modules for name in ("cutlass", "torch", "cudnn.sdpa.fwd.engine")))
print(len(manifest.engines_for(graph)) > 0, graph._candidate_engines())
"""


@pytest.mark.slow
def test_the_real_frontend_takes_padded_attention_and_none_of_its_python_engines(pytestconfig):
    if not importlib.util.find_spec("cutlass"):
        pytest.skip("nvidia-cutlass-dsl is not installed")
    with workshop(attention("m", "m"), ["cudnn"], precision="fp16", dims={"m": "1..9"}) as shop:
        (candidate,) = shop.of_variants("cudnn", "float16*")
        questions = candidate.variant.settings.questions(candidate.group)
    assert [question["tensors"]["mask"]["dim"][2:] for question in questions] == [[64, 64], [1, 64]]
    done = python("-c", _PLANNING, repr(questions[0]), cwd=pytestconfig.rootpath)
    assert done.stdout == "False False False\nTrue []\n", done.stderr
