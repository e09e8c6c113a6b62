"""Every config key, declared once: its type, default, meaning, bounds and roles.

To add a key, add a line to its section. The `ConfigDict`, the checks and docs/config.md follow from it, and the code
that is given the section can read it. A number must be finite and not negative unless its line says otherwise.
"""

import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from hintrl.errors import HintRLError
from hintrl.support.nesting import MAX_DEPTH, is_too_deep
from hintrl.support.options import Option, Role
from hintrl.support.plugins import as_reference, as_references

S = TypeVar("S")
Function = Any  # module:function, file.py:function or, in Python, the function itself

RESUMABLE = Role.RESUMABLE
NEUTRAL = Role.NEUTRAL
PER_SOURCE = Role.PER_SOURCE
INHERITED = Role.INHERITED
EXPORTED = Role.EXPORTED
SAMPLING = Role.SAMPLING
SCORING = Role.SCORING
MOST_AT_ONCE = 2**16  # rows, calls or workers. A larger number is a typing mistake, and would exhaust the memory
MOST_SECONDS = 86_400  # for a deadline. The system's timers overflow on a much larger one


def key(default: Any, meaning: str, role: Role = Role.NONE, **rules: Any) -> Any:
    """A field of a section. `rules` are further fields of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(default, meaning, role, **rules)})


def function_key(meaning: str, role: Role = Role.NONE, convert: Any = as_reference, **rules: Any) -> Any:
    return key("", meaning, role | Role.CODE | Role.FILE, convert=convert, **rules)


def _is_json_object(text: str) -> bool:
    try:
        value = json.loads(text or "{}")
        return isinstance(value, dict) and not is_too_deep(value)
    except (ValueError, RecursionError):
        return False


def _as_json(given: Any) -> Any:
    if is_too_deep(given):
        raise HintRLError(f"data.options is nested deeper than the limit of {MAX_DEPTH} levels.")
    return json.dumps(dict(given)) if isinstance(given, Mapping) else given


def _with_commas(given: Any) -> Any:
    """A list as `a,b`, and a dict as `NAME=a,NAME=b`."""
    if isinstance(given, Mapping):
        return ",".join(f"{name}={value}" for name, value in given.items())
    return ",".join(map(str, given)) if isinstance(given, list | tuple) else as_reference(given)


def _as_words(given: Any) -> Any:
    return re.findall(r"\w+", given) if isinstance(given, str) else given


def _plays_episodes(config: Mapping[str, Any]) -> bool:
    return any(value for name, value in config.items() if outside_mix(name) in ("task.tools", "task.environment"))


def _when(name: str, value: str) -> Any:
    return f"{name} is {value}", lambda config: config[name] == value


JSON_OBJECT = f"a JSON object of at most {MAX_DEPTH} levels", _is_json_object
HINT_TEMPLATE = "a template with {question} and {hint}", lambda text: "{question}" in text and "{hint}" in text
OFF_OR_FROM_ONE = "0 (off) or at least 1", lambda number: number == 0 or number >= 1
EPISODES = "task.tools or task.environment is set", _plays_episodes
JUDGED = "reward.judge is set", lambda config: any(x for name, x in config.items() if name.endswith("reward.judge"))
VARIABLE_NAME = (
    "the name of an environment variable, in capitals, not a key",
    re.compile(r"|[A-Z_][A-Z0-9_]*").fullmatch,
)
ADAM = "optim.function is unset, since that replaces AdamW", lambda config: not config["optim.function"]
DISTILS = (
    "loss.teacher and loss.divergence are set",
    lambda config: "none" not in (config["loss.teacher"], config["loss.divergence"]),
)


@dataclass(frozen=True)
class RunSettings:
    seed: int = key(
        0, "fixes the order of problems and all sampling, but not which are held out", Role.EVAL | SAMPLING | Role.HINTS
    )
    steps: int = key(100, "batches of rollouts; raise it to extend a finished run", RESUMABLE | Role.BUDGET, above=0)
    max_sampled_tokens: int = key(
        0, "the run ends with the step in which it has sampled this many; 0 is no budget", RESUMABLE | Role.BUDGET
    )
    max_flops: float = key(
        0.0, "the run ends with the step in which it has spent this many FLOPs; 0 is no budget", RESUMABLE | Role.BUDGET
    )
    max_hours: float = key(
        0.0, "the run ends once its steps and evaluations have taken this long; 0 is no budget", RESUMABLE | Role.BUDGET
    )
    tpu: str = key("", "the slice or GPUs that the recipe is sized for, which `hintrl plan` takes by default", NEUTRAL)
    profile_step: int = key(0, "trace this step into the workdir's profile/ folder; 0 is none", NEUTRAL)


@dataclass(frozen=True)
class ModelSettings:
    path: str = key("", "a hub id, a model folder, or a workdir as DIR, DIR@STEP or DIR@best", RESUMABLE | Role.FILE)
    dtype: str = key(
        "bfloat16",
        "of matmuls; auto is the faster here. Master weights are float32",
        SAMPLING,
        choices=("float32", "bfloat16", "auto"),
    )
    remat: bool = key(True, "gradient checkpointing: recompute each layer in the backward pass", NEUTRAL)
    remat_policy: str = key(
        "nothing",
        "what a layer keeps: nothing, attention's output, or that and its matmuls' products",
        NEUTRAL,
        choices=("nothing", "attention", "products"),
    )
    attention: str = key(
        "auto",
        "the kernels, for experts too: this device's, plain JAX, a TPU's or a GPU's",
        NEUTRAL,
        choices=("auto", "plain", "splash", "cudnn"),
    )
    context: int = key(0, "overrides the model's context length; 0 keeps it", SAMPLING)
    rope_theta: float = key(0.0, "overrides the model's RoPE base; 0 keeps it", SAMPLING)
    rope_scaling: str = key("", "RoPE's scaling as in a config.json, such as YaRN's", SAMPLING, must_be=JSON_OBJECT)


@dataclass(frozen=True)
class LoraSettings:
    rank: int = key(0, "above 0, the weights are frozen in model.dtype and adapters are trained", at_most=MOST_AT_ONCE)
    alpha: float = key(32.0, "the adapters' product is scaled by alpha / rank", above=0)


@dataclass(frozen=True)
class MeshSettings:
    fsdp: int = key(0, "devices that split the batch and the weights; 0 takes all that `tensor` leaves")
    tensor: int = key(0, "devices that split each matmul; with all three at 0, hintrl picks each phase's mesh")
    decode_tensor: int = key(0, "gives decoding a mesh of its own, with this `tensor`; 0 keeps the update's")


@dataclass(frozen=True)
class DataSettings:
    train: str = key(
        "",
        "a file, hf:ID[:CONFIG][@SPLIT], reasoning-gym:NAME, or a module:function that gives rows",
        RESUMABLE | PER_SOURCE | Role.FILE,
        convert=as_reference,
    )
    eval: str = key(
        "",
        "the same, or benchmarks, as a,b or NAME=a,NAME=b; unset, a fixed tenth of data.train is held out",
        RESUMABLE | PER_SOURCE | Role.FILE,
        convert=_with_commas,
    )
    eval_limit: int = key(0, "the first so many problems of each evaluation set; 0 is all", RESUMABLE | PER_SOURCE)
    root: str = key(
        "", "where benchmarks are found by name; unset, $HINT_DATA_ROOT, else the hub", NEUTRAL | Role.EVAL | Role.FILE
    )
    columns: str = key(
        "", "maps unrecognised columns, as question=NAME,answer=NAME", PER_SOURCE | Role.EVAL, convert=_with_commas
    )
    encoding: str = key("", "of text files; unset, it is detected", RESUMABLE | PER_SOURCE | Role.EVAL)
    answer_kind: str = key(
        "auto",
        "how the answers in your files are compared; auto decides for each",
        PER_SOURCE | Role.EVAL | INHERITED,
        choices=("auto", "maths", "text", "choice"),
    )
    answer_lists: str = key(
        "auto",
        "whether any item of a list of answers is right, or only all together; auto decides for each",
        PER_SOURCE | Role.EVAL | INHERITED,
        choices=("auto", "any", "all"),
    )
    hold_out_cap: int = key(500, "the most problems to hold out", PER_SOURCE, above=0)
    options: str = key(
        "",
        "further arguments for a source that generates its problems",
        PER_SOURCE | Role.EVAL | INHERITED,
        must_be=JSON_OBJECT,
        convert=_as_json,
    )
    chats: bool = key(True, "use a row's system message, earlier turns and replies", Role.EVAL | INHERITED | SAMPLING)
    supervised: bool = key(False, "rows need no answer, all of a chat's replies are read, and eval/loss is measured")


@dataclass(frozen=True)
class TaskSettings:
    tools: Function = function_key(
        "functions that the model may call, as module:function or a list; or python",
        PER_SOURCE | SAMPLING | SCORING,
        convert=as_references,
    )
    environment: Function = function_key(
        "module:Class, with reset(**row); its public methods are tools", PER_SOURCE | SAMPLING | SCORING
    )
    max_turns: int = key(
        8, "the model's turns in one episode", PER_SOURCE | SAMPLING | SCORING, above=0, only_if=EPISODES
    )
    tool_seconds: float = key(
        30.0,
        "the limit for one call of a tool or an environment",
        RESUMABLE | PER_SOURCE,
        above=0,
        at_most=MOST_SECONDS,
        only_if=EPISODES,
    )
    concurrency: int = key(
        64,
        "worker processes that run tools; at 0 the calls take turns in the training process",
        NEUTRAL | PER_SOURCE,
        at_most=MOST_AT_ONCE,
        only_if=EPISODES,
    )
    wait_tokens: int = key(
        32, "the batch decodes this far, or until idle, before it waits for a tool", NEUTRAL, above=0, only_if=EPISODES
    )


_WORDING = SAMPLING | SCORING


@dataclass(frozen=True)
class PromptSettings:
    system: str = key("", "the system message; unset, the row's or the chat template's own", _WORDING | PER_SOURCE)
    instruction: str = key(
        "Reason step by step, then give the final answer in \\boxed{}.", "follows the question", _WORDING | PER_SOURCE
    )
    choice_instruction: str = key(
        "Answer with the label of the right option.", "precedes the instruction, for multiple choice", _WORDING
    )
    code_instruction: str = key(
        "Give the whole solution in one Python code block.", "replaces the instruction, for code", _WORDING
    )
    chat_template: bool = key(True, "use the tokenizer's chat template, if it has one", _WORDING)
    thinking: bool = key(True, "the template's enable_thinking", _WORDING)
    hint_position: str = key("after", "where a hint goes, beside the question", SAMPLING, choices=("before", "after"))
    hint_after: str = key("{question}\n\nHint: {hint}", "for a hint after it", SAMPLING, must_be=HINT_TEMPLATE)
    hint_before: str = key("Hint: {hint}\n\n{question}", "for a hint before it", SAMPLING, must_be=HINT_TEMPLATE)
    hint_within: str = key(
        "",
        "for a hint at the cut of a branch; unset, what hint_after adds to a question",
        must_be=("a template with {hint}", lambda text: not text or "{hint}" in text),
    )
    max_tokens: int = key(1024, "a longer question is set aside; a hint that does not fit is skipped", above=0)


@dataclass(frozen=True)
class RolloutSettings:
    group_size: int = key(8, "rollouts of one problem that are compared", at_least=2, at_most=MOST_AT_ONCE)
    problems_per_step: int = key(128, "problems in one batch of rollouts", above=0, at_most=2**20)
    max_rounds: int = key(1, "dynamic sampling: later rounds replace problems that return no group", above=0)
    max_requests: int = key(512, "a method that makes more for one problem in one step is stopped", NEUTRAL, above=0)
    max_new_tokens: int = key(3000, "a longer response is cut off; an episode's results count too", EXPORTED, above=0)
    temperature: float = key(1.0, "for sampling, and for the trainer's log-probs", above=0)
    top_k: int = key(0, "0 is off", SCORING)
    top_p: float = key(1.0, "1 is off", SCORING, above=0, at_most=1)
    stop_ids: Sequence[int] = key(
        (),
        "token ids that end a response, beside the model's own",
        EXPORTED | SAMPLING | SCORING,
        must_be=("a list of token ids", lambda ids: all(type(x) is int for x in ids)),
    )
    stop_strings: Sequence[str] = key(
        (),
        "text that ends a response",
        EXPORTED | SAMPLING | SCORING,
        must_be=("a list of quoted strings, none empty", lambda texts: all(isinstance(x, str) and x for x in texts)),
    )
    spare_cut_off_groups: bool = key(False, "a group that is all cut off does not count as collapsed")
    look_ahead: int = key(0, "at 1, the next step starts in the slots that this step's tail frees", choices=(0, 1))
    slots: int = key(
        0,
        "the most rows decoded at once, on each shard; 0 is a whole step's, up to 512 (64 on a CPU)",
        NEUTRAL,
        at_most=MOST_AT_ONCE,
    )
    pool_tokens: int = key(0, "the KV cache's size on each shard; 0 fits it to the device", NEUTRAL, at_most=2**28)
    chunk_tokens: int = key(16, "tokens decoded between refills of the slots", NEUTRAL, above=0, at_most=MOST_AT_ONCE)


_VERDICT = PER_SOURCE | SCORING


@dataclass(frozen=True)
class RewardSettings:
    grader: str = key(
        "auto",
        "auto goes by the kind of each answer; exact compares the whole response as text",
        _VERDICT | EXPORTED,
        choices=("auto", "exact"),
    )
    extract: str = key(
        "boxed",
        "where the answer is: in a box or after ####, or failing those after “the answer is”, or the last number",
        _VERDICT | EXPORTED,
        choices=("boxed", "stated", "last_number"),
    )
    timeout_seconds: float = key(
        5.0, "the limit for checking one maths answer", RESUMABLE, above=0, at_most=MOST_SECONDS
    )
    workers: int = key(0, "answers checked at once; 0 is one a core, up to 16", NEUTRAL, at_most=MOST_AT_ONCE)
    function: Function = function_key(
        "module:function(completions, **columns), or a list; replaces the grader",
        _VERDICT | INHERITED,
        convert=as_references,
    )
    judge: Function = function_key(
        "scores responses by a rubric, in place of the grader: a server's URL, a local model, or a function",
        _VERDICT | INHERITED,
        must_be=(
            "an address with no password or query, since the config is stored. "
            "Put the key in the environment variable that judge.api_key_env names",
            re.compile(r"(?!https?://).*|https?://[^\s@?#]+").fullmatch,
        ),
    )
    rubric: str = key(
        "", "what the judge looks for, where a row has no column `rubric`", _VERDICT | INHERITED, only_if=JUDGED
    )
    weights: Sequence[float] = key(
        (),
        "of those functions, in their sum; unset, each is 1",
        _VERDICT | INHERITED,
        at_least=None,
        above=-math.inf,
    )
    function_seconds: float = key(
        300.0, "a call of one that takes longer is a checker error", RESUMABLE | INHERITED | SCORING, above=0
    )
    wait_tokens: int = key(
        256, "the batch decodes this far, or until idle, before it waits for a verdict", NEUTRAL, above=0
    )
    correct_by: str = key(
        "",
        "of several rewards, the one that decides what is correct: its name, environment or judge",
        _VERDICT | INHERITED,
        convert=as_reference,
    )
    correct_at: float | None = key(
        None,
        "that reward, or with no name their weighted sum, is correct from here up; unset, 1, or 0.7 for a judge",
        _VERDICT | INHERITED,
        at_least=None,
        above=-math.inf,
    )
    code_seconds: float = key(
        10.0,
        "for a program's assertions, or for one input; a unittest class gets 6 times this",
        SCORING,
        above=0,
        at_most=MOST_SECONDS,
    )
    code_memory_mib: int = key(2048, "for each of a program's processes", SCORING, above=0)
    unsafe_code: bool = key(False, "where the sandbox does not work, run code without it", NEUTRAL)


@dataclass(frozen=True)
class TeacherSettings:
    url: str = key(
        "",
        "an OpenAI-compatible server, usually ending in /v1",
        RESUMABLE,
        must_be=(
            "an http:// or https:// address with no password or query, since the config is stored. "
            "Put the key in the environment variable that teacher.api_key_env names",
            re.compile(r"|https?://[^\s@?#]+").fullmatch,
        ),
    )
    model: Function = function_key("the server's model; without a URL, a local model, a function, or policy")
    api_key_env: str = key(
        "",
        "the variable that holds the server's key; unset, only OpenAI gets one, $OPENAI_API_KEY",
        NEUTRAL,
        must_be=VARIABLE_NAME,
    )
    extra_body: str = key(
        "", "is added to each request; ${NAME} is that environment variable", Role.HINTS, must_be=JSON_OBJECT
    )
    temperature: float = key(0.7, "unless the method sets one", Role.HINTS)
    max_tokens: int = key(
        1024, "a longer reply is a failure, or if it is a hint, ends at its last whole sentence", Role.HINTS, above=0
    )
    thinking_tokens: int = key(16384, "what a server's model gets beside max_tokens, if it thinks", RESUMABLE)
    max_prompt_tokens: int = key(8192, "methods cut failed attempts to fit this", above=0)
    concurrency: int = key(16, "calls at once, to a server or a function", NEUTRAL, above=0, at_most=MOST_AT_ONCE)
    deadline_seconds: float = key(180.0, "for one call, with its retries", RESUMABLE, above=0, at_most=MOST_SECONDS)
    retries: int = key(3, "after a 429, a 5xx or a dropped connection", RESUMABLE)
    max_failed_steps: int = key(
        1, "stop before the update of the Nth step in a row in which every call failed", NEUTRAL, above=0
    )
    wait_tokens: int = key(1024, "the batch decodes this far before it waits for a problem's teacher", NEUTRAL)
    slots: int = key(4, "a local model's rows decoded at once, on each shard", NEUTRAL, above=0, at_most=MOST_AT_ONCE)
    thinking: bool = key(False, "a local model's enable_thinking")


def _judge_key(default: Any, meaning: str, role: Role = Role.NONE, **rules: Any) -> Any:
    return key(default, meaning, role, only_if=JUDGED, **rules)


@dataclass(frozen=True)
class JudgeSettings:
    model: str = _judge_key("", "the server's model; unset, its only one")
    template: str = _judge_key(
        "",
        "replaces the judge's prompt; it may also hold {question}, {reference} and {rubric}",
        SCORING,
        must_be=("a template with {response}", lambda text: not text or "{response}" in text),
    )
    api_key_env: str = _judge_key("", "as teacher.api_key_env", NEUTRAL, must_be=VARIABLE_NAME)
    extra_body: str = _judge_key("", "as teacher.extra_body", SCORING, must_be=JSON_OBJECT)
    max_tokens: int = _judge_key(512, "of a reply. A local model has half of them for its reason", RESUMABLE, above=0)
    thinking_tokens: int = _judge_key(16384, "what a server's model gets beside max_tokens, if it thinks", RESUMABLE)
    max_prompt_tokens: int = _judge_key(
        8192, "of a local model; a longer message is a checker error", RESUMABLE, above=0
    )
    concurrency: int = _judge_key(
        16, "calls at once, to a server or a function", NEUTRAL, above=0, at_most=MOST_AT_ONCE
    )
    deadline_seconds: float = _judge_key(
        180.0, "for one call, with its retries", RESUMABLE, above=0, at_most=MOST_SECONDS
    )
    retries: int = _judge_key(3, "after a 429, a 5xx or a dropped connection", RESUMABLE)
    slots: int = _judge_key(
        16, "a local model's rows decoded at once, on each shard", NEUTRAL, above=0, at_most=MOST_AT_ONCE
    )


@dataclass(frozen=True)
class LeakSettings:
    drop: bool = key(True, "a hint that leaks, or that the check cannot clear, is not shown; leaks are always counted")
    copied_words: int = key(16, "a run of this many words from the solution is a leak; 0 is off")
    repeats_question: bool = key(False, "the answer's value is a leak even where the question has it too")


@dataclass(frozen=True)
class LossSettings:
    objective: str = key(
        "ppo", "ppo clips the ratio; cispo caps it at 1 + clip_high, as a weight on log p", choices=("ppo", "cispo")
    )
    clip: bool = key(True, "False leaves the importance ratio unclipped")
    clip_low: float = key(0.2, "the ratio is clipped below at 1 - clip_low", at_most=1)
    clip_high: float = key(0.2, "the ratio is clipped above at 1 + clip_high")
    dual_clip: float = key(
        0.0,
        "under a negative advantage, the ratio is also held at this; 3 is usual",
        must_be=OFF_OR_FROM_ONE,
        only_if=_when("loss.objective", "ppo"),
    )
    ratio: str = key("token", "one ratio for each token, or for a whole response", choices=("token", "sequence"))
    aggregation: str = key(
        "sequence", "how the tokens' losses are averaged", choices=("sequence", "token", "constant", "sum")
    )
    divide_by_std: bool = key(True, "divide advantages by the group's standard deviation")
    shaping_gamma: float = key(0.1, "an off-policy token of probability p has the loss -A p / (p + gamma)", above=0)
    kl_weight: float = key(0.0, "KL to the initial model; at 0 no reference model is loaded")
    entropy_weight: float = key(0.0, "an entropy bonus")
    log_entropy: bool = key(False, "log the entropy as HINT does: under the trained prompt, at temperature 1", NEUTRAL)
    mask_cut_off: bool = key(False, "responses that were cut off take no loss")
    rescore: bool = key(False, "take old log-probs from a pass of the trainer, not from the sampler")
    replay_routes: bool = key(True, "with experts, a token goes to those that it went to for its old log-prob")
    hinted_old_log_probs: str = key(
        "rescored",
        "of a rollout sampled with a hint and trained without: rescored under the bare prompt, or the sampler's",
        choices=("rescored", "sampler"),
    )
    gap_weight_cap: float = key(
        0.0,
        "truncated importance sampling: weight tokens by min(trainer / sampler probability, cap); 2 is usual",
        must_be=OFF_OR_FROM_ONE,
    )
    affinity_lambda: float = key(0.0, "AAPO: a hinted group's loss is multiplied by Affinity ** lambda")
    affinity_epsilon: float = key(0.2, "Affinity's trust region is [1 - epsilon, 1 + epsilon]", above=0, below=1)
    supervised_weight: float = key(1.0, "of the supervised rows' mean -log p, beside the other rows' loss")
    teacher: str = key(
        "none",
        "distillation: the weights that score a taught rollout",
        choices=("none", "initial", "current", "average", "copy", "model"),
    )
    teacher_rate: float = key(
        0.05,
        "each step moves the average this far toward the student",
        above=0,
        at_most=1,
        only_if=_when("loss.teacher", "average"),
    )
    teacher_every_steps: int = key(20, "the copy is renewed this often", above=0, only_if=_when("loss.teacher", "copy"))
    teacher_model: str = key(
        "",
        "a hub id, folder or workdir with the same tokenizer",
        RESUMABLE | Role.FILE,
        only_if=_when("loss.teacher", "model"),
    )
    divergence: str = key("forward", "a taught token's loss", choices=("forward", "reverse", "jensen_shannon", "none"))
    divergence_weight: float = key(1.0, "of that loss", only_if=DISTILS)
    divergence_mix: float = key(
        0.5, "the teacher's share of the mixture", above=0, below=1, only_if=_when("loss.divergence", "jensen_shannon")
    )
    divergence_top_k: int = key(
        0, "only the student's likeliest tokens, and one bucket for the rest; 0 is all", only_if=DISTILS
    )
    divergence_entry_cap: float = key(0.0, "on each vocabulary entry's term; 0 is off", only_if=DISTILS)
    function: Function = function_key("module:function(group) -> loss_GT, metrics; it may call the built-in loss")
    advantage: Function = function_key("module:function(rewards_G, valid_G) -> advantages_G")
    token_loss: Function = function_key("module:function(log_probs_GT, old_GT, advantages_G, mask_GT) -> loss_GT")
    gate: Function = function_key(
        "module:function(log_ratio_GT, advantages_G, mask_GT) -> Affinity's stand-in",
        only_if=("loss.affinity_lambda, its power, is above 0", lambda config: config["loss.affinity_lambda"]),
    )


@dataclass(frozen=True)
class OptimSettings:
    learning_rate: float = key(1e-6, "at its peak")
    warmup_fraction: float = key(0.0, "the share of `steps` over which the learning rate rises", at_most=1)
    decay: str = key("none", "of the learning rate, after the warm-up", choices=("none", "linear", "cosine"))
    final_fraction: float = key(
        0.0,
        "the share of the learning rate that the decay leads to",
        at_most=1,
        only_if=("optim.decay is linear or cosine", lambda config: config["optim.decay"] != "none"),
    )
    function: Function = function_key("module:function(learning_rate) -> an optax optimiser, in place of AdamW")
    beta1: float = key(0.9, "Adam's decay of the mean gradient", below=1, only_if=ADAM)
    beta2: float = key(0.999, "Adam's decay of the mean squared gradient", below=1, only_if=ADAM)
    epsilon: float = key(1e-8, "added to Adam's denominator", above=0, only_if=ADAM)
    weight_decay: float = key(0.0, "decoupled, as in AdamW", only_if=ADAM)
    max_grad_norm: float = key(1.0, "gradient clipping; 0 is off")
    updates_per_batch: int = key(2, "mini-batches: each update takes its own share of the step's groups", above=0)
    buffer_tokens: int = key(
        0,
        "a micro-batch of gradient accumulation, on each fsdp shard, unless a row is longer; 0 is 8,192 (CPU: 1,152)",
        NEUTRAL,
        at_most=2**20,
    )
    logit_chunk: int = key(1024, "tokens of a buffer whose logits are computed at once", NEUTRAL, above=0)
    max_skipped_updates: int = key(4, "stop after this many non-finite gradients in a row", NEUTRAL, above=0)


@dataclass(frozen=True)
class EvalSettings:
    every_steps: int = key(20, "the first and the last step are always evaluated; 0 is only those", NEUTRAL)
    temperature: float = key(0.0, "0 is greedy", SCORING)
    repeats: int = key(1, "responses to each problem", SCORING, above=0, at_most=MOST_AT_ONCE)
    max_new_tokens: int = key(0, "0 is rollout.max_new_tokens", SCORING)


@dataclass(frozen=True)
class CheckpointSettings:
    every_steps: int = key(20, "the last step is always saved; 0 is only that")
    every_minutes: float = key(15.0, "also save after a step that ends this long after the last save; 0 is off")
    keep_last: int = key(2, "how many of the newest to keep", Role.STICKY, above=0)
    keep_best: bool = key(True, "also save and keep the step with the highest eval/accuracy", Role.STICKY)
    keep_every_steps: int = key(0, "also save and keep the multiples of this; 0 is none", Role.STICKY)


@dataclass(frozen=True)
class TranscriptSettings:
    every_steps: int = key(1, "0 writes none")
    problems: int = key(4, "of each step: those that collapsed first, and one that did not")
    followed: int = key(2, "further problems of each step, chosen so that the same ones recur throughout the run")
    by_token: bool = key(True, "also keep each token's log-probs, advantage and entropy: about 30 bytes a token")


@dataclass(frozen=True)
class TrackerSettings:
    names: Sequence[str] = key((), "any of tensorboard, wandb and swanlab; each is an extra", convert=_as_words)
    project: str = key("hintrl", "for wandb and swanlab")


# Each section, with the roles that all of its keys have.
SECTIONS: dict[str, tuple[Any, Role]] = {
    "": (RunSettings, Role.NONE),
    "model": (ModelSettings, Role.EVAL),
    "lora": (LoraSettings, Role.NONE),
    "mesh": (MeshSettings, NEUTRAL | Role.EVAL),
    "data": (DataSettings, Role.GRADING),
    "task": (TaskSettings, Role.EVAL | INHERITED | Role.GRADING),
    "prompt": (PromptSettings, Role.EVAL | EXPORTED),
    "rollout": (RolloutSettings, Role.EVAL),
    "reward": (RewardSettings, Role.EVAL | Role.GRADING),
    "judge": (JudgeSettings, Role.EVAL | INHERITED | Role.GRADING),
    "teacher": (TeacherSettings, Role.NONE),
    "leaks": (LeakSettings, Role.HINTS),
    "loss": (LossSettings, Role.NONE),
    "optim": (OptimSettings, Role.NONE),
    "eval": (EvalSettings, Role.EVAL),
    "checkpoint": (CheckpointSettings, NEUTRAL),
    "transcripts": (TranscriptSettings, NEUTRAL),
    "trackers": (TrackerSettings, NEUTRAL),
}
KEYS: dict[str, Option] = {
    f"{section}.{field.name}".lstrip("."): dataclasses.replace(
        field.metadata["option"], role=field.metadata["option"].role | shared
    )
    for section, (kind, shared) in SECTIONS.items()
    for field in dataclasses.fields(kind)
}
DEFAULTS = {name: option.default for name, option in KEYS.items()}
MIX_WEIGHT = Option(1.0, "a source's share of the problems, beside the others' weights", above=0)
_IN_MIX = re.compile(r"mix\.[\w-]+\.(.+)")


def outside_mix(name: str) -> str:
    """The key that `mix.NAME.KEY` sets for its source. Any other key is itself."""
    match = _IN_MIX.fullmatch(name)
    return match[1] if match else name


def has_role(name: str, roles: Role) -> bool:
    """Whether a key of a config has any of the roles. It may be a source's own key, or a method's option."""
    own = outside_mix(name)
    found = KEYS[own].role if own in KEYS else Role.NONE
    if own != name:
        found = (found & ~EXPORTED) | INHERITED | Role.GRADING  # a mix is handed on whole, and only by a workdir
    if name.startswith("method."):
        found = Role.HINTS | (Role.CODE | Role.FILE if name.endswith("parser") else Role.NONE)
    return bool(found & roles)


def with_role(config: Mapping[str, Any], roles: Role) -> dict[str, Any]:
    """The entries of a flat config whose keys have any of the roles."""
    return {name: value for name, value in config.items() if has_role(name, roles)}


def settings_from(kind: type[S], section: Any, **given: Any) -> S:
    """The dataclass `kind`, with each field that is not `given` read from that section of a config."""
    names = [field.name for field in dataclasses.fields(kind) if field.name not in given]  # type: ignore[arg-type]
    return kind(**{name: section[name] for name in names}, **given)
