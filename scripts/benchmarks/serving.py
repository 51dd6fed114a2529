"""Modules with size ranges, on three published models, beside the engines.

python -m scripts.benchmarks.serving FOLDER minilm    # 200 random shapes, then three races
python -m scripts.benchmarks.serving FOLDER from_c    # MiniLM as a C library, beside module.run
python -m scripts.benchmarks.serving FOLDER decoder   # needs torch and transformers, to export it
python -m scripts.benchmarks.serving FOLDER speech    # needs piper-tts

A module that is already in FOLDER is not made again. Run it with nothing else running.
"""

import argparse
import ctypes
import importlib
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from onnx import TensorProto

import collage
from collage.runtime import timing
from collage.runtime.externals import onnxruntime
from collage.tools import c_library
from collage.tools.benchmark import benchmark

LAYERS, HEADS, WIDTH, TOKENS = 6, 12, 64, 40
PROMPT = [464, 1266, 835, 284, 2193, 257, 649, 3303, 318]  # The best way to learn a new language is
SENTENCES = [
    "The quick brown fox jumps over the lazy dog near the quiet river bank.",
    "Please hold the line.",
    "A fixed size is not enough for a service, since every request has a length of its own.",
]


def module_for(model: Path, path: Path, **options: Any) -> Any:
    if not path.exists():
        collage.optimize(model, target="cpu", progress=True, **options).save(path)
    session = collage.InferenceSession(path)
    report, ratio = session.module.report, path.stat().st_size / model.stat().st_size
    print(
        f"Optimized in {report['optimize_seconds']:.0f} s; the file is {ratio:.2f} of the model's"
    )
    return session


def peer(model: Path, session: Any) -> Any:
    return onnxruntime.open_session(str(model), session.module.threads, optimize=True, alone=True)


def race(label: str, work: Callable[[Any], object], ours: Any, theirs: Any, rounds: int) -> None:
    own, its = timing.race([lambda: work(ours), lambda: work(theirs)], rounds, 0.0)
    ratio = statistics.median(b / a for a, b in zip(own, its, strict=False))
    print(
        f"{label}: {np.median(own):.0f} ms, ONNX Runtime {np.median(its):.0f} ms, {ratio:.2f} times"
    )


def minilm(folder: Path) -> None:
    model, path = (
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
        folder / "minilm.collage",
    )
    session = module_for(model, path, dims={"batch_size": "1..8", "sequence_length": "1..256"})
    theirs, rng, worst = peer(model, session), np.random.default_rng(0), 0.0

    def batch(rows: int, length: int) -> dict[str, Any]:
        mask = (np.arange(length) < rng.integers(1, length + 1, (rows, 1))).astype(np.int64)
        ids = rng.integers(30522, size=mask.shape) * mask
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}

    for _ in range(200):
        feed = batch(int(rng.integers(1, 9)), int(rng.integers(1, 257)))
        (got,), (want,) = session.run(None, feed), theirs.run(None, feed)
        worst = max(worst, np.abs(got - want).max() / np.abs(want).max())
    print(f"200 random shapes: relative error {worst:.1e}, {session.module.stats}")
    for rows, length in ((1, 11), (3, 37), (8, 101)):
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
    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    dims, path = {"batch_size": "1..8", "sequence_length": "1..256"}, folder / "own.collage"
    module = module_for(model, path, dims=dims, backends="tvm-tiled", search="op").module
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

        own, python = timing.race([in_c, lambda: module.run(feed)], 15, 0.15)
        ratio = statistics.median(b / a for a, b in zip(own, python, strict=False))
        print(f"{shape}: {np.median(own):.2f} ms, Python {np.median(python):.2f} ms, {ratio:.2f}")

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


def speech(folder: Path) -> None:
    piper, name = (
        importlib.import_module("piper"),
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    )
    model, _ = (Path(hf_hub_download("rhasspy/piper-voices", name + end)) for end in ("", ".json"))
    voice = piper.PiperVoice.load(model)
    ids = voice.phonemes_to_ids(voice.phonemize(SENTENCES[0])[0])
    real = {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}
    real["scales"] = np.array([0.667, 1.0, 0.8], np.float32)
    dims = {"batch_size": 1, "phonemes": "5..400"}
    session = module_for(model, folder / "speech.collage", dims=dims, inputs=real)
    groups, nodes = session.module.report["groups"], session.module.report["graph"]["nodes"]
    convolutions = {node["name"] for node in nodes if node["op"].startswith("Conv")}
    outside = sum(
        len(convolutions.intersection(g["nodes"]))
        for g in groups
        if g["pattern"] not in ("region", "model")
    )
    print(f"{outside} of {len(convolutions)} convolutions run outside an engine")
    still = piper.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0, normalize_audio=False)

    def speak(runner: Any) -> Any:
        voice.session = runner  # the client's only change
        chunks = voice.synthesize(" ".join(SENTENCES), still)
        return np.concatenate([chunk.audio_float_array for chunk in chunks])

    theirs = peer(model, session)
    got, want = speak(session), speak(theirs)
    error = np.abs(got - want).max() / np.abs(want).max()
    print(f"With no noise: relative error {error:.1e}, {session.module.stats}")
    race("Three sentences", speak, session, theirs, 7)


def main() -> None:
    studies = {study.__name__: study for study in (minilm, from_c, decoder, speech)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("study", choices=studies)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    studies[options.study](options.folder)


if __name__ == "__main__":
    main()
