"""Changes to a model's files, as other tools and people make them."""

import json

from safetensors.numpy import load_file, save_file


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.copy() for name, tensor in load_file(path).items()}), path)
