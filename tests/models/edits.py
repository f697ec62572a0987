"""Changes to a model's files, as other tools and people make them."""

import json

from safetensors.numpy import load_file, save_file


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.copy() for name, tensor in load_file(path).items()}), path)


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()
