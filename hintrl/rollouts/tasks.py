"""What each source of a config asks, and how it is judged: its reading, its framing, its tools and its grader."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from hintrl.config import all_sources, mixed_sources, plays_episodes
from hintrl.data.generated import OPENINGS
from hintrl.grading.grader import Grader
from hintrl.grading.rewards import check_deciding_reward
from hintrl.grading.sandbox import Sandbox
from hintrl.keys import RewardSettings, TaskSettings, settings_from
from hintrl.rollouts.judge import Judge
from hintrl.rollouts.toolkit import Toolkit
from hintrl.text.prompts import Framing

SANDBOX_GRACE_SECONDS = 1.0  # so that it is always the tool's own deadline that the model is told of


def training_data(config: ConfigDict) -> str:
    """Without any, an environment makes up its own problems."""
    return config.data.train or (OPENINGS if config.task.environment else "")


def reading_of(config: ConfigDict) -> dict[str, Any]:
    """The keywords for `read_named`."""
    has_environment = bool(config.task.environment)
    is_rewarded = config.reward.function or config.reward.judge or (has_environment and toolkit_of(config).gives_reward)
    names = ("columns", "encoding", "answer_kind", "answer_lists", "options", "chats", "supervised")
    keys = {name: config.data[name] for name in names}
    return {**keys, "needs_answer": not is_rewarded, "needs_question": not has_environment}


def evaluation_readings(config: ConfigDict, strict_columns: bool) -> dict[str, dict[str, Any]]:
    """The keywords for `read_named`, by source. Only what can be judged is evaluated."""
    differences = {"supervised": False, "strict_columns": strict_columns}
    return {name: {**reading_of(source), **differences} for name, source in all_sources(config).items()}


def toolkit_of(config: ConfigDict) -> Toolkit:
    seconds = config.task.tool_seconds + SANDBOX_GRACE_SECONDS
    sandbox = Sandbox(seconds, config.reward.code_memory_mib, config.reward.unsafe_code)
    episodes_per_step = config.rollout.problems_per_step * config.rollout.group_size
    return Toolkit(settings_from(TaskSettings, config.task), sandbox, episodes_per_step)


def toolkits_of(config: ConfigDict) -> dict[str, Toolkit]:
    """The toolkit of each source whose rollouts are episodes."""
    return {name: toolkit_of(source) for name, source in all_sources(config).items() if plays_episodes(source)}


def framings_of(config: ConfigDict, toolkits: Mapping[str, Toolkit]) -> dict[str, Framing]:
    framings = {}
    for name, source in all_sources(config).items():
        tools = toolkits[name].schemas if name in toolkits else ()
        framings[name] = Framing(source.prompt.system, source.prompt.instruction, tools)
    return framings


def check_rewards(config: ConfigDict) -> None:
    """Refuses rewards of which it is not known when they mean that a response is correct."""
    for name, source in all_sources(config).items():
        environment_rewards = bool(source.task.environment) and toolkit_of(source).gives_reward
        prefix = f"mix.{name}." if name else ""
        check_deciding_reward(settings_from(RewardSettings, source.reward), environment_rewards, prefix)


def grader_of(config: ConfigDict, judges: Mapping[str, Judge]) -> Grader:
    """The config's grader, with one for each source of its mix. `judges` are by their names in `reward.judge`."""
    sources = {name: grader_of(source, judges) for name, source in mixed_sources(config).items()}
    return Grader(settings_from(RewardSettings, config.reward), bool(config.task.environment), sources, judges)
