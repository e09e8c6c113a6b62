"""Pretrains a demo's tiny model on made-up examples, and caches it as an ordinary model folder."""

import json
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import tokenizers

from hintrl.errors import HintRLError, first_line
from hintrl.model.decoder import Decoder
from hintrl.model.families import read_spec
from hintrl.model.spec import ModelSpec, Params
from hintrl.model.weights import save_params
from hintrl.parallel.layout import make_layout
from hintrl.support.logs import log, progress_bar
from hintrl.support.seeding import derive_rng
from hintrl.support.storage import cache_folder

START = "<s>"
END = "</s>"
UNKNOWN = "<unk>"
BATCH = 32
PEAK_LEARNING_RATE = 3e-3
# With embeddings no larger than the other weights, the model may settle for guessing among a hint's digits.
# With smaller weights, a common digit swamps a rare one under RL.
EMBEDDING_STD = 0.4
WEIGHT_STD = 0.125
TRIES = 6


class Exchange(NamedTuple):
    """The symbols that the model reads, and those that it is to write in reply."""

    read: Sequence[str]
    written: Sequence[str]


Example = Sequence[Exchange]
Mistakes = Callable[[Sequence[Example]], np.ndarray]  # for each example, how many symbols the model would get wrong


@dataclass(frozen=True)
class TinyModel:
    name: str  # of its folder. Stored runs know the model by it, so a warm-up that gives other weights needs a new one
    symbols: Sequence[str]  # its vocabulary, beside the three markers
    chat_template: str
    steps: int
    widths: Sequence[int]  # in tokens, rising. A batch is padded to the first that holds it
    examples: Callable[[random.Random, int], Sequence[Example]]  # the batch of a step
    skill: Callable[[Mistakes], float]  # the share of fresh examples that it gets as right as they allow
    is_hopeless: Callable[[int, Mistakes], bool] = lambda step, mistakes: False  # then another seed is tried at once
    wanted_skill: float = 0.97
    layers: int = 2
    context: int = 128
    rope_theta: float = 100.0

    @property
    def vocabulary(self) -> dict[str, int]:
        return {symbol: number for number, symbol in enumerate([UNKNOWN, START, END, *self.symbols])}

    @property
    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": len(self.vocabulary),
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": self.layers,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "max_position_embeddings": self.context,
            "rope_theta": self.rope_theta,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": False,
            "bos_token_id": self.vocabulary[START],
            "eos_token_id": self.vocabulary[END],
        }


def folder_of(tiny: TinyModel) -> Path:
    """The warmed-up model, made on first use under $HINTRL_CACHE (by default ~/.cache/hintrl)."""
    cache = cache_folder()
    folder = cache / tiny.name
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder.parent)
    except OSError as error:
        raise HintRLError(
            f"Cannot write to {cache} ({first_line(error)}). Set HINTRL_CACHE to another folder."
        ) from error
    with scratch:
        log.info("Warming up the demo's model. This happens once; it is kept in %s.", folder)
        draft = Path(scratch.name) / "model"
        draft.mkdir()
        (draft / "config.json").write_text(json.dumps(tiny.config, indent=2))
        _save_tokenizer(tiny, draft)
        save_params(draft, read_spec(tiny.config), _checked_pretrain(tiny))
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # else another run got there first, with the same model
                raise
    return folder


def _save_tokenizer(tiny: TinyModel, folder: Path) -> None:
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(tiny.vocabulary, UNKNOWN))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens([UNKNOWN, START, END])
    backend.add_tokens([symbol for symbol in tiny.symbols if len(symbol) > 1])
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": START,
        "eos_token": END,
        "unk_token": UNKNOWN,
        "chat_template": tiny.chat_template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _as_arrays(tiny: TinyModel, examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
    """Tokens, and which of them the model writes."""
    vocabulary = tiny.vocabulary
    tokens_BT = np.zeros((len(examples), tiny.widths[-1]), np.int32)
    written_BT = np.zeros(tokens_BT.shape, bool)
    for row, example in enumerate(examples):
        symbols = [START]
        for read, written in example:
            start = len(symbols) + len(read)
            symbols += [*read, *written, END]
            written_BT[row, start : len(symbols)] = True
        tokens_BT[row, : len(symbols)] = [vocabulary[symbol] for symbol in symbols]
    width = next(width for width in tiny.widths if not written_BT[:, width:].any())
    return tokens_BT[:, :width], written_BT[:, :width]


def _checked_pretrain(tiny: TinyModel) -> Params:
    """Rounding differs between machines, and with it the course of training. A model that did not learn is no use."""
    for seed in range(TRIES):
        params, skill = _pretrain(tiny, seed)
        if skill >= tiny.wanted_skill:
            return params
        log.warning("The warmed-up model gets only %.0f%% of its examples right. Trying another seed.", 100 * skill)
    raise HintRLError(f"The demo's model did not learn its examples in {TRIES} tries.")


def _pretrain(tiny: TinyModel, seed: int) -> tuple[Params, float]:
    """The weights, and their skill."""
    layout = make_layout(1, devices=jax.local_devices()[:1])
    model = Decoder(read_spec(tiny.config), layout, support=len(tiny.vocabulary))
    schedule = optax.warmup_cosine_decay_schedule(0, PEAK_LEARNING_RATE, 50, tiny.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.98))

    def logits(params: Params, tokens_BT: jax.Array) -> jax.Array:
        inputs_BT = tokens_BT[:, :-1]
        return model.apply({"params": params}, inputs_BT, np.ones(inputs_BT.shape, bool))

    def loss(params: Params, tokens_BT: jax.Array, written_BT: jax.Array) -> jax.Array:
        losses_BT = optax.softmax_cross_entropy_with_integer_labels(logits(params, tokens_BT), tokens_BT[:, 1:])
        return losses_BT.mean(where=written_BT[:, 1:])

    @jax.jit
    def step(params: Params, state: optax.OptState, *batch: jax.Array) -> tuple[Params, optax.OptState]:
        with model.precision():
            grads = jax.grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state  # type: ignore[return-value]

    @jax.jit
    def count_mistakes(params: Params, tokens_BT: jax.Array, written_BT: jax.Array) -> jax.Array:
        is_wrong_BT = logits(params, tokens_BT).argmax(-1) != tokens_BT[:, 1:]
        return (is_wrong_BT & written_BT[:, 1:]).sum(-1)

    def mistakes(examples: Sequence[Example]) -> np.ndarray:
        return np.asarray(count_mistakes(params, *_as_arrays(tiny, examples)))

    params = jax.device_put(_random_params(model.spec, seed), layout.sharding())
    state = optimizer.init(params)
    rng = derive_rng("warm-up", seed)
    with progress_bar("warm-up", tiny.steps, "step", leave=False) as bar:
        for number in range(tiny.steps):
            params, state = step(params, state, *_as_arrays(tiny, tiny.examples(rng, number)))
            bar.update()
            if tiny.is_hopeless(number, mistakes):
                break
    return params, tiny.skill(mistakes)


def _random_params(spec: ModelSpec, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    params = {}
    for name, weight in spec.weights().items():
        drawn = rng.normal(0, EMBEDDING_STD if name == "embed" else WEIGHT_STD, weight.shape)
        params[name] = (np.ones(weight.shape) if name.endswith("norm") else drawn).astype(np.float32)
    return params
