"""Checkpoints that lack their commit file: one is what a killed save leaves, and several are a partial copy."""

from hintrl.errors import HintRLError
from hintrl.support import storage
from hintrl.support.logs import log

COMMIT_FILE = "commit_success.txt"  # Orbax writes it last


def clear_killed_save(folder: storage.Path, last_whole: int) -> None:
    """Makes way for the run to save that step again. It refuses, and changes nothing, where no kill explains them."""
    found = [path for path in storage.children(folder) if path.is_dir()]
    later = sorted((path for path in found if path.name.isdigit() and int(path.name) > last_whole), key=_step)
    if len(later) > 1:
        way_back = f"resume from step {last_whole}" if last_whole else "start again"
        raise HintRLError(
            f"The checkpoints {', '.join(path.name for path in later)} in {folder} lack {COMMIT_FILE}, as after a "
            f"partial copy. Nothing was changed. Copy them again. If you know that one is whole, create an empty "
            f"{COMMIT_FILE} in it, and its checksums will be checked. Or move them away, to {way_back}."
        )
    for path in found:
        if "orbax-checkpoint-tmp" in path.name:
            path.rmtree()
    for path in later:
        if storage.is_object_store(folder):  # there a save is written in place, and nothing can be renamed
            log.info("%s is what a killed save left, and is deleted.", path)
            path.rmtree()
        else:
            _set_aside(path)


def _set_aside(path: storage.Path) -> None:
    """On a disk, a save gets its name only once it is whole. So this one may be, and is kept with its metrics."""
    workdir = path.parent.parent
    kept = workdir / f"unfinished-{len(list(workdir.glob('unfinished-*'))) + 1}"
    kept.mkdir()
    if (workdir / "metrics.jsonl").exists():
        storage.write_whole(kept / "metrics.jsonl", (workdir / "metrics.jsonl").read_bytes())
    path.rename(kept / path.name)
    log.warning("The checkpoint %s lacks %s, so it is not used. It was moved to %s.", path.name, COMMIT_FILE, kept)


def _step(path: storage.Path) -> int:
    return int(path.name)
