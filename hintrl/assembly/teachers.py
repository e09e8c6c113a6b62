"""Opens the teacher that a config names, and checks that it answers."""

import inspect
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from ml_collections import ConfigDict

from hintrl.assembly.loading import with_overrides
from hintrl.assembly.settings import settings_from
from hintrl.errors import HintRLError
from hintrl.grading.grader import Grader
from hintrl.support.plugins import first_name, is_reference, load_function
from hintrl.teaching.function import FunctionTeacher
from hintrl.teaching.leaks import LeakCheck, LeakSettings
from hintrl.teaching.replies import RememberingTeacher
from hintrl.teaching.teacher import POLICY, CalledTeacher, TeacherSettings
from hintrl.teaching.tutoring import Tutoring, calling


def plain_tutoring(config: ConfigDict, grader: Grader) -> Tutoring:
    """The leak check, with no teacher."""
    return Tutoring(
        LeakCheck(settings_from(LeakSettings, config.leaks), grader), settings_from(TeacherSettings, config.teacher)
    )


def has_local_teacher(config: ConfigDict) -> bool:
    teacher = config.teacher
    return bool(teacher.model) and not teacher.url and teacher.model != POLICY and not has_function_teacher(config)


def has_function_teacher(config: ConfigDict) -> bool:
    """A function without parameters is none. It gives a local model's folder, as it may in `model.path`."""
    teacher = config.teacher
    if teacher.url or not is_reference(teacher.model):
        return False
    return bool(inspect.signature(load_function(teacher.model, "teacher.model")).parameters)


def require_teacher(config: ConfigDict) -> None:
    if not (config.teacher.url or config.teacher.model):
        raise HintRLError(
            f"The method {config.method_name} needs a teacher. Set teacher.url (an OpenAI-compatible server), or "
            "teacher.model to a local model, a module:function or `policy`."
        )


@contextmanager
def open_tutoring(config: ConfigDict, grader: Grader) -> Iterator[Tutoring]:
    """With a server or a function, if the config has one. `Assembly.actor` adds a teacher that needs a device."""
    tutoring = plain_tutoring(config, grader)
    settings = tutoring.settings
    if not settings.url and not has_function_teacher(config):
        yield tutoring
        return
    teacher: CalledTeacher
    if settings.url:
        from hintrl.teaching.server import ServerTeacher  # slow to import

        teacher = server = ServerTeacher(settings)
    else:
        teacher = FunctionTeacher(settings)
    with closing(RememberingTeacher(teacher, first_name(settings.model))) as called:
        if settings.url:
            server.check()
        yield replace(
            tutoring, teacher=calling(called), called=called, served_model=server.model if settings.url else ""
        )


def local_teacher_config(config: ConfigDict, context: int) -> ConfigDict:
    """The teacher as a model of its own, which shares only the mesh's keys and the dtype with the policy."""
    teacher = config.teacher
    if teacher.max_tokens >= context:
        raise HintRLError(f"teacher.max_tokens ({teacher.max_tokens}) fills the teacher's context of {context} tokens.")
    keys = {
        "model.path": teacher.model,
        "model.dtype": config.model.dtype,
        "model.attention": config.model.attention,
        "prompt.max_tokens": min(teacher.max_prompt_tokens, context - teacher.max_tokens),
        "prompt.thinking": teacher.thinking,
        "rollout.max_new_tokens": teacher.max_tokens,
        "rollout.slots": teacher.slots,
        "rollout.chunk_tokens": config.rollout.chunk_tokens,
        "mesh.fsdp": config.mesh.fsdp,
        "mesh.tensor": config.mesh.tensor,
        "mesh.decode_tensor": config.mesh.decode_tensor,
        "tpu": config.tpu,
    }
    return with_overrides(ConfigDict(), keys)
