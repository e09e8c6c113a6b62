"""Every config key, with its default. A recipe starts from `get_config(method)` and changes what it needs.

Any key can be overridden on the command line, as `--config.rollout.group_size=16`.
"""

from ml_collections import ConfigDict, FieldReference

from hintrl.configs.methods import apply_method


def function_key(reference: object = "") -> FieldReference:
    """A key that takes `module:function`, `file.py:function` or, in Python, the function itself."""
    return FieldReference(reference, field_type=object)


def get_config(method: str = "grpo") -> ConfigDict:
    config = ConfigDict()
    config.seed = 0  # fixes the order of problems and all sampling, but not which are held out
    config.steps = 100  # batches of rollouts; raise it to extend a finished run
    config.max_sampled_tokens = 0  # the run ends with the step in which it has sampled this many; 0 is no budget
    config.max_hours = 0.0  # or in which its steps and evaluations have taken this long; 0 is no budget
    config.tpu = ""  # the slice or GPUs that the recipe is sized for, which `hintrl plan` takes by default
    config.profile_step = 0  # trace this step into the workdir's profile/ folder; 0 is none

    config.model = model = ConfigDict()
    model.path = ""  # a hub id, a model folder, or a workdir as DIR, DIR@STEP or DIR@best
    model.dtype = "bfloat16"  # of products: bfloat16, float32, or auto for the faster here; master weights are float32
    model.remat = True  # recompute each layer in the backward pass, to save memory
    model.remat_policy = "nothing"  # what it keeps: nothing, attention (its output), or that and the products
    model.attention = "auto"  # auto: this device's kernels; plain: plain JAX; splash: a TPU's; cudnn: a GPU's
    model.context = 0  # overrides the model's context length; 0 keeps it
    model.rope_theta = 0.0  # overrides the model's RoPE base; 0 keeps it
    model.rope_scaling = ""  # RoPE's scaling, as the JSON object of a config.json, such as YaRN's

    config.lora = lora = ConfigDict()
    lora.rank = 0  # above 0, the weights are frozen in model.dtype and adapters of this rank are trained
    lora.alpha = 32.0  # their product is scaled by alpha / rank

    config.mesh = mesh = ConfigDict()
    mesh.fsdp = 0  # devices that split the batch and the weights; 0 takes all that `tensor` leaves
    mesh.tensor = 0  # devices that split each product; with all three at 0, hintrl picks each phase's mesh
    mesh.decode_tensor = 0  # gives decoding a mesh of its own, with this `tensor`; 0 keeps the update's

    config.data = data = ConfigDict()
    data.train = ""  # a file, hf:ID[:CONFIG][@SPLIT], reasoning-gym:NAME, or a module:function that gives rows
    data.eval = ""  # the same, or benchmarks, as a,b or NAME=a,NAME=b; unset, a fixed tenth of data.train is held out
    data.eval_limit = 0  # the first so many problems of each evaluation set; 0 is all
    data.root = ""  # where benchmarks are found by name; unset, $HINT_DATA_ROOT, else the hub
    data.columns = ""  # maps columns that are not recognised, as question=NAME,answer=NAME
    data.encoding = ""  # of text files; unset, it is detected
    data.answer_kind = "auto"  # how the answers in your files are compared: maths, text, choice, or auto to decide each
    data.hold_out_cap = 500  # the most problems to hold out
    data.options = ""  # a JSON object of further arguments for a source that generates its problems
    data.chats = True  # use a row's system message, its earlier turns and its replies
    data.supervised = False  # a row needs no answer, a chat is read for all its replies, and eval/loss is measured

    config.task = task = ConfigDict()
    task.tools = function_key()  # functions that the model may call, as module:function or a list; or python
    task.environment = function_key()  # module:Class, with reset(**row); its public methods are tools
    task.max_turns = 8  # that the model takes in one episode
    task.tool_seconds = 30.0  # for one call of a tool, or of an environment's other methods
    task.concurrency = 64  # episodes whose tools run at once; at 0 they take turns on the main thread
    task.wait_tokens = 32  # the batch decodes this far, or until it is idle, before it waits for a tool

    config.mix = ConfigDict()  # several sources: mix.NAME.weight, and mix.NAME.KEY for each key that differs there

    config.prompt = prompt = ConfigDict()
    prompt.system = ""  # the system message; unset, it is the row's, or the chat template may add its own
    prompt.instruction = "Reason step by step, then give the final answer in \\boxed{}."  # follows the question
    prompt.choice_instruction = "Answer with the label of the right option."  # precedes it, for multiple choice
    prompt.code_instruction = "Give the whole solution in one Python code block."  # replaces it, for code
    prompt.chat_template = True  # use the tokenizer's chat template, if it has one
    prompt.thinking = True  # the template's enable_thinking (Qwen3)
    prompt.hint_position = "after"  # before or after the question
    prompt.hint_after = "{question}\n\nHint: {hint}"  # the template for a hint after the question
    prompt.hint_before = "Hint: {hint}\n\n{question}"  # the template for a hint before the question
    prompt.max_tokens = 1024  # a longer question is set aside; a hint that does not fit is skipped

    config.rollout = rollout = ConfigDict()
    rollout.group_size = 8  # rollouts of one problem that are compared
    rollout.problems_per_step = 128  # problems in one batch of rollouts
    rollout.max_rounds = 1  # of drawing problems: later rounds replace those for which the method returns no group
    rollout.max_requests = 512  # a method that makes more for one problem in one step is stopped
    rollout.max_new_tokens = 3000  # a response that has not stopped by then is cut off; an episode's results count too
    rollout.temperature = 1.0  # the trainer scores at this temperature too
    rollout.top_k = 0  # 0 is off
    rollout.top_p = 1.0  # 1 is off
    rollout.stop_ids = ()  # token ids that end a response, beside the model's own
    rollout.stop_strings = ()  # text that ends a response
    rollout.spare_cut_off_groups = False  # a group that is all cut off does not count as collapsed
    rollout.look_ahead = 0  # at 1, the next step's problems start in the slots that this step's tail leaves empty
    rollout.slots = 0  # the most rows decoded at once, on each shard; 0 is a whole step's, up to 512 (64 on a CPU)
    rollout.pool_tokens = 0  # of keys and values, on each shard; 0 fits the pool to the device
    rollout.prefill_batch = 1  # retired: prefill is sized with rollout.pool_tokens
    rollout.chunk_tokens = 16  # tokens decoded between refills of the slots

    config.reward = reward = ConfigDict()
    reward.grader = "auto"  # auto: by the kind of each answer; exact compares the whole response as text
    reward.extract = "boxed"  # boxed: a box or ####; last_number: failing those, the last number
    reward.timeout_seconds = 5.0  # for one maths answer
    reward.workers = 0  # answers checked at once; 0 is one a core, up to 16
    reward.function = function_key()  # module:function(completions, **columns), or a list; replaces the grader
    reward.weights = ()  # of those functions, in their sum; unset, each is 1
    reward.function_seconds = 300.0  # for one call of it; a later result is a checker error
    reward.wait_tokens = 256  # the batch decodes this far, or until it is idle, before it waits for a verdict
    reward.correct_by = ""  # of several rewards, the one that decides what is correct: its name, or environment
    reward.correct_at = None  # that reward, or with no name their weighted sum, is correct from here up; unset, 1
    reward.code_seconds = 10.0  # for a program's assertions, or for one input; a unittest class gets 6 times this
    reward.code_memory_mib = 2048  # for each of its processes
    reward.unsafe_code = False  # where the sandbox does not work, run code without it

    config.teacher = teacher = ConfigDict()
    teacher.url = ""  # an OpenAI-compatible server, usually ending in /v1
    teacher.model = function_key()  # the server's model; without a URL, a local model, a function, or policy
    teacher.api_key_env = ""  # the variable that holds the server's key; unset, only OpenAI gets one, $OPENAI_API_KEY
    teacher.extra_body = ""  # a JSON object that is added to each request; ${NAME} is that environment variable
    teacher.temperature = 0.7  # unless the method sets one
    teacher.max_tokens = 1024  # a longer reply is a failure, or if it is a hint, ends at its last whole sentence
    teacher.thinking_tokens = 16384  # what a server's model gets beside max_tokens, if it is found to think
    teacher.max_prompt_tokens = 8192  # methods cut failed attempts to fit this
    teacher.concurrency = 16  # calls at once, to a server or a function
    teacher.deadline_seconds = 180.0  # for one call, with its retries
    teacher.retries = 3  # after a 429, a 5xx or a dropped connection
    teacher.max_failed_steps = 1  # stop before the update of the Nth step in a row in which every call failed
    teacher.wait_tokens = 1024  # the batch decodes this far, then waits for a problem's teacher and takes in its retry
    teacher.slots = 4  # a local model's rows decoded at once, on each shard
    teacher.thinking = False  # a local model's enable_thinking

    config.leaks = leaks = ConfigDict()
    leaks.drop = True  # a hint that leaks, or that the check cannot clear, is not shown; leaks are counted either way
    leaks.copied_words = 16  # a run of this many words from the solution is a leak; 0 is off
    leaks.repeats_question = False  # the answer's value is a leak even where the question has it too

    config.loss = loss = ConfigDict()
    loss.objective = "ppo"  # ppo clips the update; cispo caps the ratio at 1 + clip_high, as a weight on log p
    loss.clip = True  # False leaves the ratio unclipped
    loss.clip_low = 0.2  # the ratio is clipped below at 1 - clip_low
    loss.clip_high = 0.2  # and above at 1 + clip_high
    loss.dual_clip = 0.0  # under a negative advantage, the ratio is also held at this; 0 is off, 3 is usual
    loss.ratio = "token"  # token, or sequence: one ratio for a whole response
    loss.aggregation = "sequence"  # sequence, token, constant or sum
    loss.divide_by_std = True  # divide advantages by the group's standard deviation
    loss.shaping_gamma = 0.1  # an off-policy token of probability p has the loss -A p / (p + gamma)
    loss.kl_weight = 0.0  # KL to the initial model; at 0 no reference model is loaded
    loss.entropy_weight = 0.0  # an entropy bonus
    loss.log_entropy = False  # log the entropy as HINT does: the trainer's, under the trained prompt, at temperature 1
    loss.mask_cut_off = False  # responses that were cut off take no loss
    loss.rescore = False  # take old log-probs from a pass of the trainer, not from the sampler
    loss.hinted_old_log_probs = "rescored"  # when sampled with a hint and trained without: rescored (bare) or sampler
    loss.gap_weight_cap = 0.0  # weight tokens by min(trainer / sampler probability, cap); 0 is off, 2 is usual
    loss.affinity_lambda = 0.0  # AAPO: a hinted group's loss is multiplied by Affinity ** lambda
    loss.affinity_epsilon = 0.2  # Affinity's trust region is [1 - epsilon, 1 + epsilon]
    loss.supervised_weight = 1.0  # of the supervised rows' mean -log p, beside the other rows' loss
    loss.teacher = "none"  # the weights that score a taught rollout: initial, current, average, copy or model
    loss.teacher_rate = 0.05  # average: each step moves it this far toward the student
    loss.teacher_every_steps = 20  # copy: it is renewed this often
    loss.teacher_model = ""  # model: a hub id, folder or workdir with the same tokenizer
    loss.divergence = "forward"  # a taught token's loss: forward or reverse KL, jensen_shannon, or none
    loss.divergence_weight = 1.0  # of that loss
    loss.divergence_mix = 0.5  # jensen_shannon: the teacher's share of the mixture
    loss.divergence_top_k = 0  # only the student's likeliest tokens, and one bucket for the rest; 0 is all
    loss.divergence_entry_cap = 0.0  # on each vocabulary entry's term; 0 is off
    loss.function = function_key()  # module:function(group) -> loss_GT, metrics; it may call the built-in loss
    loss.options = ConfigDict()  # those that loss.function declares
    loss.advantage = function_key()  # module:function(rewards_G, valid_G) -> advantages_G
    loss.token_loss = function_key()  # module:function(log_probs_GT, old_GT, advantages_G, mask_GT) -> loss_GT
    loss.gate = function_key()  # module:function(log_ratio_GT, advantages_G, mask_GT) -> Affinity's stand-in

    config.optim = optim = ConfigDict()
    optim.learning_rate = 1e-6  # at its peak
    optim.warmup_fraction = 0.0  # the share of `steps` over which the learning rate rises
    optim.decay = "none"  # after the warm-up: none, linear or cosine
    optim.final_fraction = 0.0  # the share of the learning rate that the decay leads to
    optim.function = function_key()  # module:function(learning_rate) -> an optax optimiser, in place of AdamW
    optim.beta1 = 0.9  # Adam's decay of the mean gradient
    optim.beta2 = 0.999  # Adam's decay of the mean squared gradient
    optim.epsilon = 1e-8  # added to Adam's denominator
    optim.weight_decay = 0.0  # decoupled, as in AdamW
    optim.max_grad_norm = 1.0  # 0 is off
    optim.updates_per_batch = 2  # each takes its own share of the step's groups
    optim.buffer_tokens = 0  # in one pass, on each fsdp shard; 0 is 8,192, or 1,152 on a CPU. A longer row gets more
    optim.logit_chunk = 1024  # tokens of a buffer whose logits are computed at once
    optim.micro_batch_groups = 1  # retired: use optim.buffer_tokens
    optim.micro_batch_rows = 0  # retired: use optim.buffer_tokens
    optim.max_skipped_updates = 4  # stop after this many non-finite gradients in a row

    config.eval = evaluation = ConfigDict()
    evaluation.every_steps = 20  # the first and the last step are always evaluated; 0 is only those
    evaluation.temperature = 0.0  # 0 is greedy
    evaluation.repeats = 1  # responses to each problem
    evaluation.max_new_tokens = 0  # 0 is rollout.max_new_tokens

    config.checkpoint = checkpoint = ConfigDict()
    checkpoint.every_steps = 20  # the last step is always saved; 0 is only that
    checkpoint.every_minutes = 15.0  # also save after a step that ends this long after the last save; 0 is off
    checkpoint.keep_last = 2  # how many of the newest to keep
    checkpoint.keep_best = True  # also save and keep the step with the highest eval/accuracy
    checkpoint.keep_every_steps = 0  # also save and keep the multiples of this; 0 is none

    config.transcripts = transcripts = ConfigDict()
    transcripts.every_steps = 1  # 0 writes none
    transcripts.problems = 4  # of each step, those that collapsed first
    transcripts.followed = 2  # further problems of each step, chosen so that the same ones come up throughout the run
    transcripts.by_token = True  # also keep each token's log-probs, advantage and entropy: about 30 bytes a token

    config.trackers = trackers = ConfigDict()
    trackers.names = ()  # any of tensorboard, wandb and swanlab; each is an extra
    trackers.project = "hintrl"  # for wandb and swanlab

    apply_method(config, method)
    return config
