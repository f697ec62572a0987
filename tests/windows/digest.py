"""Prints, as JSON, a digest of all that the native path computes for SmolLM2, and the model's folder."""

import hashlib
import json
import sys

from huggingface_hub import snapshot_download

import kvactors as kv
from kvactors.backends.native.convert import packed_weights
from kvactors.models import load_model


def digests(folder):
    found = {}
    for weights in ("int8", "int4"):
        with kv.start(folder, devices=["CPU"], kernels="native", weights=weights) as rt:
            chat = rt.spawn("Be brief.")
            reply = chat.generate("Why is the sea salty?", max_tokens=48, temperature=0.8, top_p=0.9, seed=1)
            logits = rt.spawn().feed(chat.tokens, logits="all")
        found[weights] = {
            "weights": packed_weights(load_model(folder, weights=weights)).index.digest,
            "logits": hashlib.sha256(logits.tobytes()).hexdigest(),
            "reply": reply.text,
        }
    return found


if __name__ == "__main__":
    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    json.dump({"folder": folder, "digests": digests(folder)}, sys.stdout)
