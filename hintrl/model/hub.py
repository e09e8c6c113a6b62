"""Finds a model's folder, on disk or on the Hugging Face hub, and reads its small files."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub

from hintrl.errors import HintRLError, first_line
from hintrl.model.families import read_spec
from hintrl.model.weights import weight_files
from hintrl.support import storage
from hintrl.support.logs import activity
from hintrl.support.storage import read_json

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FILES = ["*.json", "model*.safetensors", "*.model", "merges.txt", "vocab.txt", "*.jinja"]


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def fetch_config(name: str) -> dict[str, Any]:
    with _asking_hub(name):
        return read_json(Path(huggingface_hub.hf_hub_download(name, "config.json")))


def cached_config(name: str) -> dict[str, Any] | None:
    """The config of a model on the hub, if it was fetched before. It asks no server."""
    file = huggingface_hub.try_to_load_from_cache(name, "config.json")
    return read_json(Path(file)) if isinstance(file, str) else None


def find_folder(name: str) -> Path:
    if is_hub_id(name):
        read_spec(fetch_config(name))  # an unsupported model is refused before its weights are fetched
        with _asking_hub(name), activity(f"Downloading {name}"):
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["*/*"]))
    folder = storage.locate(name)
    if not folder.is_dir():
        raise HintRLError(f"There is no model folder {name}.")
    if not (folder / "config.json").exists():
        raise HintRLError(f"{folder} is not a model folder: it has no config.json.")
    return storage.download(folder)


@contextmanager
def _asking_hub(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise HintRLError(
            f"The model {name} is not a folder here, and the Hugging Face hub did not give it ({first_line(error)}). "
            "Check the name; a gated model needs HF_TOKEN."
        ) from error


def stop_ids(folder: Path) -> list[int]:
    """The ids at which the model's own files say that a response ends."""
    ids: list[int] = []
    for name in ("generation_config.json", "config.json"):
        eos = read_json(folder / name).get("eos_token_id") if (folder / name).exists() else None
        if eos is not None:
            ids += eos if isinstance(eos, list) else [eos]
    return ids


def fingerprint(folder: Path) -> str:
    """Tells models apart, wherever they are kept, from the config and 64 evenly spaced pieces of each weight file."""
    digest = hashlib.sha256(json.dumps(read_json(folder / "config.json"), sort_keys=True).encode())
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for piece in range(64):
                file.seek(size * piece // 64)
                digest.update(file.read(65536))
    return digest.hexdigest()[:16]
