"""How far a runtime's next-token distributions are from those of transformers in f32.

The text is a set of prompts, each with a reply sampled from the f32 model, so it needs no data set.
This runs as a process of its own, so that torch is never resident while something is timed.
"""

import sys
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from . import drivers
from .drivers import Setup
from .models import ModelFiles
from .prompts import ACCURACY_PROMPTS
from .results import Accuracy
from .runtimes import RUNTIMES

REPLY_TOKENS = 128
ROOM = 4096
"""Holds all the texts at once."""


class Job(msgspec.Struct, frozen=True):
    runtime: str
    source: str
    threads: int


def measure(job: Job) -> Accuracy:
    files, runtime = ModelFiles(Path(job.source)), RUNTIMES[job.runtime]
    if not files.texts.exists():
        _write_reference(files)
    texts = msgspec.json.decode(files.texts.read_bytes(), type=list[list[int]])
    reference = np.split(np.load(files.reference, mmap_mode="r"), np.cumsum([len(t) for t in texts[:-1]]))
    measured = drivers.module(runtime).logits(Setup(runtime, files, job.threads, ROOM), texts)

    divergences, agreements = [], []
    for expected, logits in zip(reference, measured, strict=True):
        p, q = _log_softmax(expected), _log_softmax(logits)
        divergences.extend((np.exp(p) * (p - q)).sum(axis=1))
        agreements.extend(p.argmax(axis=1) == q.argmax(axis=1))
    if not np.isfinite(divergences).all():
        raise RuntimeError(f"{job.runtime} gave logits that are not finite.")
    return Accuracy(
        positions=len(divergences),
        mean=float(np.mean(divergences)),
        error=float(np.std(divergences) / np.sqrt(len(divergences))),
        percentile_99=float(np.percentile(divergences, 99)),
        same_top=float(np.mean(agreements)),
    )


def _write_reference(files: ModelFiles) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(files.source, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(files.source, dtype=torch.float32)
    # Scoring a large model takes minutes on a small machine, so it gets every other prompt.
    prompts = ACCURACY_PROMPTS[:: 2 if model.num_parameters() > 1e9 else 1]
    # Not the chat template, whose system prompt would be scored again in every text.
    turns = [f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n" for prompt in prompts]
    batch = tokenizer(turns, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    sampled = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=REPLY_TOKENS)

    texts = []
    for turn, reply in zip(turns, sampled[:, batch.input_ids.shape[1] :].tolist(), strict=True):
        end = [*reply, tokenizer.eos_token_id].index(tokenizer.eos_token_id)
        texts.append(tokenizer.encode(turn) + reply[:end])
    with torch.no_grad():
        logits = [model(torch.tensor([tokens])).logits[0].numpy() for tokens in texts]
    files.cache.mkdir(parents=True, exist_ok=True)
    np.save(files.reference, np.concatenate(logits))
    files.texts.write_bytes(msgspec.json.encode(texts))  # Last: it says that the logits are whole.


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


if __name__ == "__main__":
    accuracy = measure(msgspec.json.decode(sys.stdin.buffer.read(), type=Job))
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(accuracy))
