"""Hugging Face folders, written by the safetensors package."""

import json

from safetensors.torch import save_file


def save(folder, tensors, files=1, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "toy"} | config))
    if files == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    places = {name: f"model-{at % files}.safetensors" for at, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({it: tensors[it] for it in tensors if places[it] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
