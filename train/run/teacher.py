"""The teacher of a distillation, and what a run may ask of it."""

from pathlib import Path

from mindling.errors import MindlingError
from mindling.locate import is_hub_name
from mindling.model.folder import LoadedModel, load_model
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.options import DistillOptions


def load_teacher(options: DistillOptions, copy: Path | None = None) -> LoadedModel:
    """A resumed run takes its own `copy`, since --teacher may have been pruned or trained further."""
    if options.teacher is None:
        raise MindlingError("distill needs a model to learn from. Pass --teacher, such as a larger model's run.")
    try:
        return load_model(copy or options.teacher)
    except MindlingError as error:
        raise MindlingError(str(error).replace("--model", "--teacher")) from error


def refuse_what_the_teacher_lacks(options: DistillOptions, on_chats: bool, can_chat: bool, context: int | None) -> None:
    """A student copies whatever its teacher says, so the teacher is asked only what it has learned."""
    if on_chats and not can_chat:
        raise MindlingError(
            "The data holds chats, but the teacher has not learned to chat. Run `mindling sft` on the teacher first, "
            "or distill on text."
        )
    if context and context < (options.max_seq_len or 0) and "max_seq_len" in options.given:
        raise MindlingError(
            f"The teacher can read only {context} tokens at a time. Lower --max_seq_len to that, or leave it out."
        )


def refuse_other_tokenizer(options: DistillOptions, student: Tokenizer, teacher: Tokenizer) -> None:
    if student.fingerprint != teacher.fingerprint:
        raise MindlingError(
            f"The student and --teacher {options.teacher} have different tokenizers, so the same id means a different "
            "token to each of them. Leave out --model and --tokenizer to start a new student with the teacher's "
            "tokenizer, or train on text that the teacher has written."
        )


def public_name(teacher: str) -> str:
    """For the model's record, which holds no local paths."""
    path = Path(teacher)
    if is_hub_name(teacher):
        return teacher
    path = path.resolve()
    if path.parent.name == "checkpoints":
        return path.parent.parent.name
    return path.parent.name if path.name == "model" else path.name
