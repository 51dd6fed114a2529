"""Modules for many sizes, on published models, beside the engines.

python -m scripts.benchmarks.serving FOLDER minilm    # with no flag: many shapes, then races
python -m scripts.benchmarks.serving FOLDER from_c    # MiniLM as a C library, beside module.run
python -m scripts.benchmarks.serving FOLDER decoder   # needs torch and transformers, to export it
python -m scripts.benchmarks.serving FOLDER piper     # needs piper-tts
python -m scripts.benchmarks.serving FOLDER kokoro
python -m scripts.benchmarks.serving FOLDER detr      # needs optimum-onnx and timm, to export it

A module that is already in FOLDER is not made again. Run it with nothing else running.
"""

import ctypes
import importlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto

import collage
from collage.runtime.externals import onnxruntime
from collage.runtime.spec import Arrays
from collage.tools import c_library
from collage.tools.benchmark import benchmark
from scripts.benchmarks import published_models, shared

LAYERS, HEADS, WIDTH, TOKENS = 6, 12, 64, 40
PROMPT = [464, 1266, 835, 284, 2193, 257, 649, 3303, 318]  # The best way to learn a new language is
SENTENCES = [
    "The quick brown fox jumps over the lazy dog near the quiet river bank.",
    "Please hold the line.",
    "A fixed size is not enough for a service, since every request has a length of its own.",
]


def module_for(model: Path, path: Path, **options: Any) -> Any:
    session = collage.InferenceSession(shared.built(model, path, **options))
    print(f"The file is {path.stat().st_size / model.stat().st_size:.2f} of the model's")
    return session


def peer(model: Path, session: Any) -> Any:
    return onnxruntime.open_session(str(model), session.module.threads, optimize=True, alone=True)


def race(label: str, work: Callable[[Any], object], ours: Any, theirs: Any, rounds: int) -> None:
    shared.compare(label, lambda: work(ours), {"ONNX Runtime": lambda: work(theirs)}, rounds)


def minilm(folder: Path) -> None:
    model, path = shared.minilm(), folder / "minilm.collage"
    session = module_for(model, path)
    theirs, rng, worst = peer(model, session), np.random.default_rng(0), 0.0

    def batch(rows: int, length: int) -> dict[str, Any]:
        mask = (np.arange(length) < rng.integers(1, length + 1, (rows, 1))).astype(np.int64)
        ids = rng.integers(30522, size=mask.shape) * mask
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}

    for rows, length in ((1, 1), (1, 512), (300, 9), *rng.integers(1, (9, 257), (50, 2))):
        feed = batch(rows, length)
        (got,), (want,) = session.run(None, feed), theirs.run(None, feed)
        worst = max(worst, np.abs(got - want).max() / np.abs(want).max())
    print(f"The extremes and 50 random shapes: relative error {worst:.1e}, {session.module.stats}")
    for rows, length in ((1, 11), (3, 37), (7, 90)):
        np.savez(inputs := folder / f"minilm-{rows}x{length}.npz", **batch(rows, length))
        result = benchmark(path, str(model), inputs, None, 11)
        peers = ", ".join(f"{name} {each['ms']:.1f} ms" for name, each in result["peers"].items())
        own, ratio = result["latency_ms"]["p50"], result["speedup"]
        print(f"{rows}x{length}: {own:.1f} ms, {peers}, {ratio:.2f} times")


class CArray(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("data", "shape")),
        *((name, ctypes.c_int32) for name in ("rank", "type")),
    )


def from_c(folder: Path) -> None:
    path = folder / "own.collage"
    module = module_for(shared.minilm(), path, backends="tvm-tiled").module
    c_library.write(path, folder / "c")
    library = ctypes.CDLL(str(folder / "c/libown.so"))
    loaded, context = ctypes.c_void_p(), ctypes.c_void_p()
    assert not library.own_load(bytes(folder / "c/own.weights"), 0, ctypes.byref(loaded))
    assert not library.own_new_context(loaded, ctypes.byref(context))

    def compare(shape: Any) -> None:
        ones, result = np.ones(tuple(shape), np.int64), CArray()
        feed = {spec.name: ones for spec in module.inputs}
        inputs = (CArray * 3)(
            *[CArray(ones.ctypes.data, shape.ctypes.data, 2, TensorProto.INT64)] * 3
        )

        def in_c() -> None:
            assert not library.own_run(context, inputs, 3, ctypes.byref(result), 1)

        shared.compare(f"{shape} from C", in_c, {"Python": lambda: module.run(feed)})

    for shape in ((1, 11), (3, 37), (8, 101)):
        compare(np.array(shape, np.int64))


def export_decoder(path: Path, pasts: list[str]) -> None:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    network = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", use_kernels=False
    )

    def forward(ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        cache = transformers.DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = network(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(t for kept in cache.layers for t in (kept.keys, kept.values))

    wrapper = torch.nn.Module()
    wrapper.network, wrapper.forward = network, forward
    presents = [name.replace("past_key_values", "present") for name in pasts]
    axes = {name: {0: "batch", 1: "seq"} for name in ("input_ids", "position_ids", "logits")}
    axes |= {"attention_mask": {0: "batch", 1: "total"}}
    axes |= {name: {0: "batch", 2: "past"} for name in pasts}
    axes |= {name: {0: "batch", 2: "total"} for name in presents}
    example = [torch.ones(2, length, dtype=torch.long) for length in (3, 8, 3)]
    torch.onnx.export(
        wrapper.eval(),
        (*example, *(torch.zeros(2, HEADS, 5, WIDTH) for _ in pasts)),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *pasts],
        output_names=["logits", *presents],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def decoder(folder: Path) -> None:
    pasts = [f"past_key_values.{n}.{kind}" for n in range(LAYERS) for kind in ("key", "value")]
    if not (model := folder / "distilgpt2.onnx").exists():
        export_decoder(model, pasts)
    dims = {"batch": 1, "seq": "1..32", "past": "0..255", "total": "past+seq"}
    session = module_for(model, folder / "distilgpt2.collage", dims=dims)

    def decode(runner: Any) -> list[int]:
        tokens, past = list(PROMPT), [np.zeros((1, HEADS, 0, WIDTH), np.float32)] * len(pasts)
        for _ in range(TOKENS):
            places = np.arange(past[0].shape[2], len(tokens))[None]
            feed = {"input_ids": np.array(tokens)[places], "position_ids": places}
            feed["attention_mask"] = np.ones((1, len(tokens)), np.int64)
            logits, *past = runner.run(None, feed | dict(zip(pasts, past, strict=True)))
            tokens.append(int(logits[0, -1].argmax()))
        return tokens

    theirs = peer(model, session)
    print(f"The same {TOKENS} tokens: {decode(session) == decode(theirs)}, {session.module.stats}")
    race("Decoding", decode, session, theirs, 5)


def print_engine_nodes(module: collage.Module) -> None:
    kinds = {node["name"]: node["op"] for node in module.report["graph"]["nodes"]}
    regions = (g for g in module.report["groups"] if g["pattern"] in ("region", "model"))
    print("On an engine:", dict(Counter(kinds.get(n, n) for g in regions for n in g["nodes"])))


def piper(folder: Path) -> None:
    client, name = (
        importlib.import_module("piper"),
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    )
    model, _ = (Path(hf_hub_download("rhasspy/piper-voices", name + end)) for end in ("", ".json"))
    voice = client.PiperVoice.load(model)
    ids = voice.phonemes_to_ids(voice.phonemize(SENTENCES[0])[0])
    real = {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}
    real["scales"] = np.array([0.667, 1.0, 0.8], np.float32)
    session = module_for(model, folder / "piper.collage", inputs=real)
    print_engine_nodes(session.module)
    still = client.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0, normalize_audio=False)

    def speak(runner: Any) -> Any:
        voice.session = runner  # the client's only change
        chunks = voice.synthesize(" ".join(SENTENCES), still)
        return np.concatenate([chunk.audio_float_array for chunk in chunks])

    theirs = peer(model, session)
    got, want = speak(session), speak(theirs)
    error = np.abs(got - want).max() / np.abs(want).max()
    print(f"With no noise: relative error {error:.1e}, {session.module.stats}")
    race("Three sentences", speak, session, theirs, 7)


def unseen(model: Path, path: Path, seen: list[Arrays], other: Arrays, label: str) -> None:
    """Optimized on some calls, and raced on one of another size."""
    session = module_for(model, path, inputs=seen)
    print_engine_nodes(session.module)
    race(label, lambda runner: runner.run(None, other), session, peer(model, session), 5)
    print(session.module.stats)


def kokoro(folder: Path) -> None:
    """With made-up phonemes and a made-up voice."""
    model = Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    rng = np.random.default_rng(0)
    voice = {"style": rng.standard_normal((1, 256), np.float32) / 10, "speed": np.ones(1, "f")}
    seen, other = (
        voice | {"input_ids": np.array([[0, *rng.integers(43, 69, n), 0]])} for n in (20, 30)
    )
    unseen(model, folder / "kokoro.collage", [seen], other, "30 phonemes")


def detr(folder: Path) -> None:
    model = published_models.by_optimum("facebook/detr-resnet-50", folder / "detr") / "model.onnx"
    rng, names = np.random.default_rng(0), [i.name for i in onnx.load(model).graph.input]

    def picture(*size: int) -> Arrays:
        pixels, mask = rng.standard_normal((1, 3, *size), np.float32), np.ones((1, *size), np.int64)
        return dict(zip(names, (pixels, mask), strict=False))

    unseen(model, folder / "detr.collage", [picture(480, 640)], picture(512, 768), "512x768")


if __name__ == "__main__":
    shared.run_studies(__doc__, minilm, from_c, decoder, piper, kokoro, detr)
