"""Answer faster by drafting tokens from the prompt. It decodes greedily, as generate.py does.

python examples/draft.py smollm.collage smollm/tokenizer.json "Fix the spelling: ..."

Where the last few tokens have been seen before, those that followed them are a guess at what comes
next. One step checks the whole guess, and `rewind` takes back the part that was wrong.
"""

import itertools
import sys
from collections.abc import Iterator

import numpy as np

import collage

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"  # SmolLM2's
MOST_TOKENS, MATCH, LONGEST_DRAFT = 200, 3, 15


def draft(tokens: list[int], most: int) -> list[int]:
    """What followed the last tokens the last time that they were seen."""
    ending = tokens[-MATCH:]
    for end in range(len(tokens) - 1, MATCH - 1, -1):
        if tokens[end - MATCH : end] == ending:
            return tokens[end : end + most]
    return []


def step(new: list[int], length: int) -> dict[str, np.ndarray]:
    return {"input_ids": np.array([new]), "attention_mask": np.ones((1, length), np.int64)}


def greedy(module: collage.Module, prompt: list[int], count: int) -> Iterator[int]:
    reader, checker = module.stream(last=True), module.stream()  # a check reads every position
    tokens = [*prompt, int(reader.run(step(prompt, len(prompt)))["logits"][0, -1].argmax())]
    yield tokens[-1]
    state, size = reader.state, 1
    while (left := len(prompt) + count - len(tokens)) > 0:
        guess = draft(tokens, min(size, left - 1))
        call = step([tokens[-1], *guess], len(tokens) + len(guess))
        chosen, state = checker.run({**call, **state})["logits"][0].argmax(-1).tolist(), {}
        right = next((at for at, token in enumerate(guess) if token != chosen[at]), len(guess))
        checker.rewind(len(guess) - right)
        if guess:
            size = min(2 * size + 1, LONGEST_DRAFT) if right == len(guess) else max(size // 2, 1)
        tokens += chosen[: right + 1]
        yield from chosen[: right + 1]


if __name__ == "__main__":
    from tokenizers import Tokenizer

    path, vocabulary, question = sys.argv[1:]
    tokenizer = Tokenizer.from_file(vocabulary)
    answer = greedy(collage.load(path), tokenizer.encode(CHAT.format(question)).ids, MOST_TOKENS)
    end = tokenizer.token_to_id("<|im_end|>")
    print(tokenizer.decode(list(itertools.takewhile(lambda token: token != end, answer))))
