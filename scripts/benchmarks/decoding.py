"""Generating with streams: drafted tokens beside plain ones, and Whisper beside its rivals.

python -m scripts.benchmarks.decoding FOLDER drafts    # needs onnxruntime-genai, to export it
python -m scripts.benchmarks.decoding FOLDER whisper   # needs optimum-onnx, ctranslate2, espeak-ng
"""

import functools
import runpy
import subprocess
import sys
import wave
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import collage
from collage.optimizer.rivals.contestants import LOADERS
from collage.runtime import host
from collage.runtime.spec import Arrays
from scripts.benchmarks import published_models, shared

EXAMPLE = Path(__file__).parents[2] / "examples" / "draft.py"
TEXT = (
    "The harbour town wakes early. Before dawn the boats leave the quay, and the bakers light "
    "their ovens. By seven the market is full of voices, and children hurry past the stalls on "
    "their way to school. In the afternoon the wind turns, the boats come home, and the gulls "
    "follow them in."
)
QUESTIONS = {
    "Correcting": f'Correct the spelling mistakes and change nothing else:\n\n"{TEXT}"',
    "Answering": "Why is the sky blue?",
}
COPYING = f"{TEXT}\n\n{TEXT}\n\n"  # asked in a chat, so small a model rewords a text
TOKENS = 90
WHISPER, START, END = "openai/whisper-tiny", [50258, 50259, 50359, 50363], 50257


def drafts(folder: Path) -> None:
    if not (model := folder / "smollm" / "model.onnx").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4"]
        builder += ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", str(model.parent)]
        subprocess.run([*builder, "-e", "cpu", "--extra_options", "hf_token=false"], check=True)
    module = collage.load(shared.built(model, folder / "smollm.collage"))
    example = runpy.run_path(str(EXAMPLE))
    tokenizer = Tokenizer.from_file(str(model.with_name("tokenizer.json")))

    def plain(module: collage.Module, new: list[int], count: int) -> Iterator[int]:
        stream = module.stream(last=True)
        for length in range(len(new), len(new) + count):
            new = [int(stream.run(example["step"](new, length))["logits"][0, -1].argmax())]
            yield from new

    def answer(decode: Callable[..., Iterator[int]], prompt: list[int]) -> list[int]:
        return list(decode(module, prompt, TOKENS))

    texts = {label: example["CHAT"].format(question) for label, question in QUESTIONS.items()}
    for label, text in {"Copying": COPYING, **texts}.items():
        prompt = tokenizer.encode(text).ids
        own, its = (functools.partial(answer, way, prompt) for way in (example["greedy"], plain))
        whole = prompt + (tokens := its())
        seen = sum(example["draft"](whole[:at], 1) == [whole[at]] for at in range(-TOKENS, 0))
        label += f", {seen} of {TOKENS} tokens repeated, the same: {own() == tokens}"
        shared.compare(label, own, {"plain decoding": its})


def features(folder: Path) -> np.ndarray:
    subprocess.run(["espeak-ng", "-w", path := folder / "speech.wav", TEXT], check=True)
    with wave.open(str(path)) as file:
        rate, samples = file.getframerate(), np.frombuffer(file.readframes(1 << 30), np.int16)
    places = np.arange(0, len(samples), rate / 16_000)
    sound = np.interp(places, np.arange(len(samples)), samples / 32768)
    extractor = import_module("transformers").AutoFeatureExtractor.from_pretrained(WHISPER)
    return np.asarray(extractor(sound, sampling_rate=16_000).input_features, np.float32)


def decoded(run: Callable[[Arrays], Arrays], heard: np.ndarray, state: Arrays) -> list[int]:
    """`state` is the first step's, or empty for a stream."""
    tokens, new = list[int](), START
    while new != [END] and len(tokens) < 200:
        outputs = run({"input_ids": np.array([new]), "encoder_hidden_states": heard} | state)
        if state:
            kept = {name.replace("present", "past_key_values"): a for name, a in outputs.items()}
            state = state | {
                n: a for n, a in kept.items() if n in state and (not tokens or "decoder" in n)
            }
            state["use_cache_branch"] = np.array([True])
        tokens += (new := [int(outputs["logits"][0, -1].argmax())])
    return tokens[:-1]


def whisper(folder: Path) -> None:
    files, sound = published_models.by_optimum(WHISPER, folder / "whisper"), features(folder)
    models = files / "encoder_model.onnx", files / "decoder_model_merged.onnx"
    encode, decode = (LOADERS["onnxruntime"](model, host.cores()) for model in models)
    (heard,) = encode({"input_features": sound}).values()
    kinds = [f"{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    empty = np.zeros((1, 6, 0, 64), np.float32)
    first = {f"past_key_values.{n}.{kind}": empty for n in range(4) for kind in kinds}
    first["use_cache_branch"] = np.array([False])
    if not (calls := folder / "whisper-calls").exists():
        with collage.install(record=calls):
            session = import_module("onnxruntime").InferenceSession(models[1])
            names = [output.name for output in session.get_outputs()]
            decoded(
                lambda feed: dict(zip(names, session.run(None, feed), strict=True)), heard, first
            )
    encoder, decoder = (
        collage.load(shared.built(model, folder / f"{model.stem}.collage", inputs=given))
        for model, given in zip(models, ({"input_features": sound}, calls), strict=True)
    )
    own, its = (functools.partial(decoded, run, heard, first) for run in (decoder.run, decode))
    label = f"The decoder through run, {len(its())} tokens, the same: {own() == its()}"
    shared.compare(label, own, {"ONNX Runtime": its})
    print(f"Its own verdict: {decoder.report['speedup']['median']:.2f}, {decoder.stats}")

    ctranslate2 = import_module("ctranslate2")
    if not (converted := folder / "whisper-ct2").exists():
        ctranslate2.converters.TransformersConverter(WHISPER).convert(str(converted))
    rival = ctranslate2.models.Whisper(
        str(converted), compute_type="float32", intra_threads=host.cores()
    )

    def theirs() -> list[int]:
        view = ctranslate2.StorageView.from_array(sound)
        (result,) = rival.generate(
            view, [START], beam_size=1, suppress_blank=False, suppress_tokens=[]
        )
        return list(result.sequences_ids[0])

    def ours() -> list[int]:
        (heard,) = encoder.run({"input_features": sound}).values()
        return decoded(decoder.stream(last=True).run, heard, {})

    shared.compare(f"A transcript, the same: {ours() == theirs()}", ours, {"CTranslate2": theirs})


if __name__ == "__main__":
    shared.run_studies(__doc__, drafts, whisper)
