"""Hugging Face data sets: `hf:ID[:CONFIG][@SPLIT]` on the hub, or a folder that `datasets` reads."""

import os
from typing import Any

from hintrl.errors import HintRLError, first_line, how_to_install

PREFIX = "hf:"


def load_rows(source: str) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise HintRLError(
            f"{source} is a Hugging Face data set, which needs the datasets extra. {how_to_install('datasets')}"
        ) from error

    name, _, split = source.removeprefix(PREFIX).partition("@")
    name, _, config = name.partition(":")
    try:
        if any(os.path.exists(os.path.join(name, file)) for file in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, config or None)
    except Exception as error:
        raise HintRLError(
            f"Cannot load the data set {source} ({first_line(error)}). A gated one needs HF_TOKEN."
        ) from error
    if not isinstance(loaded, dict):
        return loaded
    if not split and len(loaded) == 1:
        return next(iter(loaded.values()))
    if split not in loaded:
        raise HintRLError(
            f"{source} has the splits {', '.join(loaded)}. Name one, as in hf:{name}@{next(iter(loaded))}."
        )
    return loaded[split]


def download_file(source: str) -> str:
    """The local path of `hf://datasets/OWNER/NAME/FILE`."""
    import huggingface_hub

    *repository, file = source.removeprefix("hf://datasets/").split("/", 2)
    try:
        return huggingface_hub.hf_hub_download("/".join(repository), file, repo_type="dataset")
    except Exception as error:
        raise HintRLError(f"Cannot download {source} ({first_line(error)}). A gated set needs HF_TOKEN.") from error
