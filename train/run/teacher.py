"""The two models of a distillation, and what they must have in common."""

from dataclasses import replace

from mindling.console import say
from mindling.errors import MindlingError
from mindling.model.folder import LoadedModel, load_model
from mindling.train.options import DistillOptions
from mindling.train.run.initial_model import (
    InitialModel,
    as_chat_tokenizer,
    model_to_pretrain,
    new_model,
    with_adapter,
)
from mindling.train.run.length import with_length


def load_teacher(options: DistillOptions) -> LoadedModel:
    if options.teacher is None:
        raise MindlingError("distill needs a model to learn from. Pass --teacher, such as a larger model's run.")
    try:
        return load_model(options.teacher)
    except MindlingError as error:
        raise MindlingError(str(error).replace("--model", "--teacher")) from error


def fitted_to_teacher(options: DistillOptions, teacher: LoadedModel, on_chats: bool) -> DistillOptions:
    """A student copies whatever its teacher says, so the teacher is asked only what it has learned."""
    if on_chats and not teacher.can_chat:
        raise MindlingError(
            "The data holds chats, but the teacher has not learned to chat. Run `mindling sft` on the teacher first, "
            "or distill on text."
        )
    if (context := teacher.model.config.max_position_embeddings) >= options.max_seq_len:
        return options
    if "max_seq_len" in options.given:
        raise MindlingError(
            f"The teacher knows only {context} positions. Lower --max_seq_len to that, or leave it out."
        )
    say(f"The teacher knows only {context} positions, so the run lowers --max_seq_len to that.")
    return with_length(options, context)


def student_of(teacher: LoadedModel, options: DistillOptions, on_chats: bool) -> InitialModel:
    """`--model`, or else a new model with the teacher's tokenizer."""
    if options.model is None and options.lora_rank:
        raise MindlingError("--lora_rank adapts a trained student. Pass --model, or leave the flag out.")
    if options.model is None and options.tokenizer is None:
        student = new_model(options, teacher.tokenizer)
    else:
        student = model_to_pretrain(options)
    assert student.tokenizer is not None
    if student.tokenizer.fingerprint != teacher.tokenizer.fingerprint:
        raise MindlingError(
            f"The student and --teacher {options.teacher} have different tokenizers, so an id means another token to "
            "each. Leave out --model and --tokenizer to start a new student with the teacher's tokenizer, or train on "
            "text that the teacher has written."
        )
    return replace(
        student,
        build=lambda tokenizer: with_adapter(student.build(tokenizer), options),
        tokenizer=as_chat_tokenizer(student.tokenizer) if on_chats else student.tokenizer,
    )
