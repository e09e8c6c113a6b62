"""Pretrains the demo's model to copy from a hint, and caches it as an ordinary model folder.

Each example has a fresh random table, so the model knows nothing of the secret one.
"""

import json
import random
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import tokenizers

from hintrl.demo import cipher
from hintrl.errors import HintRLError, first_line
from hintrl.model.decoder import Decoder
from hintrl.model.families import read_spec
from hintrl.model.spec import ModelSpec, Params
from hintrl.model.weights import save_params
from hintrl.parallel.layout import make_layout
from hintrl.support.logs import log, progress_bar
from hintrl.support.seeding import derive_rng
from hintrl.support.storage import cache_folder

# Stored runs name this model by its version. A warm-up that gives other weights needs a new one.
VERSION = 1
STEPS = 2000
FULL_HINT_STEPS = 500  # at the start: copying is found sooner where every digit can be copied
BATCH = 32
PEAK_LEARNING_RATE = 3e-3
REVEALED_ENTRIES = (0, 2, 3, 4, 4, 5, 5, 5)
HINT_FIRST_SHARE = 0.3
HINT_WRITING_ROWS = 4  # of each batch
# With embeddings no larger than the other weights, the model may settle for guessing among the hint's digits.
# With smaller weights, a common digit swamps a rare one under RL.
EMBEDDING_STD, WEIGHT_STD = 0.4, 0.125
WANTED_ACCURACY = 0.97
TRIES = 6
EARLY_CHECK_STEP = 700  # a model that copies nothing by now will not

HINT_AFTER, HINT_BEFORE = "{question}[{hint}]", "[{hint}]{question}"
WRITE_HINTS = "?{solution}"  # answered with three levels, separated by |
START, END, UNKNOWN = "<s>", "</s>", "<unk>"
SYMBOLS = [UNKNOWN, START, END, *cipher.LETTERS, *cipher.DIGITS, *"[]=?|"]
LENGTH = 34

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(SYMBOLS),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128,
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": SYMBOLS.index(START),
    "eos_token_id": SYMBOLS.index(END),
}


def model_folder() -> Path:
    """The warmed-up model, made on first use under $HINTRL_CACHE (by default ~/.cache/hintrl)."""
    cache = cache_folder()
    folder = cache / f"demo-model-v{VERSION}"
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
        (draft / "config.json").write_text(json.dumps(CONFIG, indent=2))
        _save_tokenizer(draft)
        save_params(draft, read_spec(CONFIG), _checked_pretrain())
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # else another run got there first, with the same model
                raise
    return folder


def _save_tokenizer(folder: Path) -> None:
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({s: i for i, s in enumerate(SYMBOLS)}, UNKNOWN))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens([UNKNOWN, START, END])
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": START,
        "eos_token": END,
        "unk_token": UNKNOWN,
        "chat_template": "{{ bos_token }}{{ messages[-1].content }}=",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _translation(rng: random.Random, revealed: int | None) -> tuple[str, str]:
    table, word = cipher.random_table(rng), cipher.random_word(rng)
    hint = cipher.entries(rng.sample(word, revealed or rng.choice(REVEALED_ENTRIES)), table)
    template = HINT_BEFORE if rng.random() < HINT_FIRST_SHARE else HINT_AFTER
    return template.format(question=word, hint=hint) if hint else word, cipher.entries(word, table)


def _hint_writing(rng: random.Random) -> tuple[str, str]:
    table, word = cipher.random_table(rng), cipher.random_word(rng)
    levels = "|".join(cipher.entries(word[:count], table) for count in cipher.LEVEL_ENTRIES)
    return WRITE_HINTS.format(solution=cipher.entries(word, table)), levels


def _batch(rng: random.Random, revealed: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Tokens, and which of them are the response."""
    tokens_BT, response_BT = np.zeros((BATCH, LENGTH), np.int32), np.zeros((BATCH, LENGTH), bool)
    for row in range(BATCH):
        prompt, response = _hint_writing(rng) if row < HINT_WRITING_ROWS else _translation(rng, revealed)
        symbols = [START, *prompt, "=", *response, END]
        tokens_BT[row, : len(symbols)] = [SYMBOLS.index(symbol) for symbol in symbols]
        response_BT[row, len(prompt) + 2 : len(symbols)] = True
    return tokens_BT, response_BT


def _checked_pretrain() -> Params:
    """Rounding differs between machines, and with it the course of training. A model that cannot copy is no use."""
    for seed in range(TRIES):
        params, accuracy = _pretrain(seed)
        if accuracy >= WANTED_ACCURACY:
            return params
        log.warning("The warmed-up model follows only %.0f%% of its hints. Trying another seed.", 100 * accuracy)
    raise HintRLError(f"The demo's model did not learn to copy from a hint in {TRIES} tries.")


def _pretrain(seed: int) -> tuple[Params, float]:
    """The weights, and the share of fresh examples in which they miss no more than the hint withholds."""
    model = Decoder(read_spec(CONFIG), make_layout(1, devices=jax.local_devices()[:1]), support=len(SYMBOLS))
    schedule = optax.warmup_cosine_decay_schedule(0, PEAK_LEARNING_RATE, 50, STEPS)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.98))
    everything_BT = np.ones((BATCH, LENGTH - 1), bool)

    def loss(params: Params, tokens_BT: jax.Array, response_BT: jax.Array) -> jax.Array:
        logits_BTV = model.apply({"params": params}, tokens_BT[:, :-1], everything_BT)
        losses_BT = optax.softmax_cross_entropy_with_integer_labels(logits_BTV, tokens_BT[:, 1:])
        return losses_BT.mean(where=response_BT[:, 1:])

    @jax.jit
    def step(params: Params, state: optax.OptState, *batch: jax.Array) -> tuple[Params, optax.OptState]:
        with model.precision():
            grads = jax.grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state  # type: ignore[return-value]

    @jax.jit
    def accuracy(params: Params, withheld: int, tokens_BT: jax.Array, response_BT: jax.Array) -> jax.Array:
        chosen_BT = model.apply({"params": params}, tokens_BT[:, :-1], everything_BT).argmax(-1)
        return (((chosen_BT != tokens_BT[:, 1:]) & response_BT[:, 1:]).sum(-1) <= withheld).mean()

    def checked(params: Params, withheld: int) -> float:
        fresh = derive_rng("warm-up check")
        return float(
            np.mean([accuracy(params, withheld, *_batch(fresh, cipher.WORD_LENGTH - withheld)) for _ in range(8)])
        )

    params, rng = jax.device_put(_random_params(model.spec, seed), model.layout.sharding()), derive_rng("warm-up", seed)
    state = optimizer.init(params)
    with progress_bar("warm-up", STEPS, "step", leave=False) as bar:
        for number in range(STEPS):
            params, state = step(params, state, *_batch(rng, cipher.WORD_LENGTH if number < FULL_HINT_STEPS else None))
            bar.update()
            if number == EARLY_CHECK_STEP and checked(params, 0) < 0.5:
                break
    return params, min(checked(params, withheld) for withheld in (0, 1, 2))


def _random_params(spec: ModelSpec, seed: int) -> dict[str, np.ndarray]:
    rng, params = np.random.default_rng(seed), {}
    for name, weight in spec.weights().items():
        drawn = rng.normal(0, EMBEDDING_STD if name == "embed" else WEIGHT_STD, weight.shape)
        params[name] = (np.ones(weight.shape) if name.endswith("norm") else drawn).astype(np.float32)
    return params
