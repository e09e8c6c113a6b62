"""`hintrl export`"""

import json
import os
import pathlib
import tempfile

import jax

from hintrl.errors import HintRLError, first_line
from hintrl.model.adapters import Base, save_adapters
from hintrl.model.weights import save_params
from hintrl.parallel import hosts
from hintrl.parallel.layout import Layout, make_layout
from hintrl.run.adapter_base import NoBaseError, loadable_base
from hintrl.run.sources import INHERITED, SETTINGS_FILE, SETTINGS_FORMAT, ModelSource, open_checkpoint, split_of
from hintrl.run.split import write_exported_split
from hintrl.support import storage
from hintrl.support.keys import outside_mix
from hintrl.support.logs import log
from hintrl.text.tokenizer import Tokenizer

_BASE_WRITTEN = (
    "%s So the adapter's base is exported too, as %s. If you move it, change base_model_name_or_path in "
    "adapter_config.json."
)


@hosts.command
def export(workdir: storage.Name, out: storage.Name, dtype: str = "float32", adapter: bool = False) -> storage.Path:
    """Writes a checkpoint (`DIR`, `DIR@STEP` or `DIR@best`) as a folder that transformers loads.

    LoRA is merged, or with `adapter` is written alone, for PEFT. If PEFT could not load the model that the
    adapter was trained on, that is written too, to the folder `base`.
    bfloat16 halves the size, but rounds away the small changes of a short run.
    """
    target = storage.locate(out)
    if dtype not in ("float32", "bfloat16"):
        raise HintRLError(f"dtype must be float32 or bfloat16, not {dtype!r}.")
    if target.exists() and (not target.is_dir() or storage.children(target)):
        raise HintRLError(f"{target} is not an empty folder. Choose another, so that nothing is overwritten.")
    source = open_checkpoint(os.fspath(workdir))
    remote = storage.is_object_store(target)
    if adapter and source.step == 0:
        raise HintRLError(f"{workdir} is step 0, the model that the run started from, which has no adapter yet.")
    if adapter and not source.lora:
        raise HintRLError(f"{workdir} was trained in full, so it has no adapter to export.")
    in_host_memory = make_layout(1, devices=jax.local_devices(backend="cpu")[:1])
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=None if remote else target.parent, prefix=".export-") as scratch:
            draft = pathlib.Path(scratch) / "model"
            tokenizer = Tokenizer.load(source.folder)
            trained = source.settings
            stop_ids = source.stop_ids(tokenizer, trained["prompt.chat_template"], trained["rollout.stop_ids"])
            source.write_description(draft, tokenizer, dtype, stop_ids)
            if adapter and source.lora:
                (draft / "config.json").unlink()  # transformers would look for whole weights beside it
                try:
                    base = loadable_base(source)
                except NoBaseError as reason:
                    base = _write_base(source, tokenizer, in_host_memory, dtype, draft, target)
                    log.warning(_BASE_WRITTEN, reason, base.name)
                save_adapters(draft, source.spec, source.lora, source.read_trained(in_host_memory), base, dtype)
            else:
                save_params(draft, source.spec, source.load_params(in_host_memory, dtype), dtype)
            settings = {key: value for key, value in source.settings.items() if key.startswith(INHERITED)}
            stored = {"format": SETTINGS_FORMAT, "step": source.step, "settings": settings}
            (draft / SETTINGS_FILE).write_text(json.dumps(stored, indent=2))
            write_exported_split(draft, split_of(source.name))
            if remote:
                storage.upload(draft, target)
            else:
                draft.replace(target)
    except OSError as error:
        raise HintRLError(f"Cannot write {target} ({first_line(error)}).") from error
    if any(value for key, value in source.settings.items() if outside_mix(key) in ("task.tools", "task.environment")):
        log.warning("An export names no code. To evaluate it, give task.tools or task.environment again.")
    return target


def _write_base(
    source: ModelSource, tokenizer: Tokenizer, layout: Layout, dtype: str, draft: pathlib.Path, target: storage.Path
) -> Base:
    source.write_description(draft / "base", tokenizer, dtype)
    save_params(draft / "base", source.spec, source.read_frozen(layout, dtype), dtype)
    return Base(str(target / "base") if storage.is_object_store(target) else os.path.abspath(target / "base"))
