"""Learn from a larger model: `accelerate launch train/distill.py --model STUDENT --teacher RUN --data_path FILE`."""

from collections.abc import Sequence
from pathlib import Path

from mindling.errors import MindlingError
from mindling.program import clear_errors
from mindling.sample import sample_rows
from mindling.train.options import DistillOptions
from mindling.train.options.settings import parse_options, with_settings


def distill(options: DistillOptions) -> Path:
    """Distillation, on text or on chats. Run to the end, and return the run folder."""
    # These load torch, which `--help` should not wait for.
    from mindling.model.folder import weights_fingerprint
    from mindling.train.data.rows.chats import Chats
    from mindling.train.data.rows.documents import Documents
    from mindling.train.data.rows.formats import holds_chats
    from mindling.train.objectives.distillation import Distillation
    from mindling.train.report.samples import reply_to_a_question, text_from_nothing
    from mindling.train.run.folder import earlier_run
    from mindling.train.run.initial_model import load_teacher, student_of
    from mindling.train.run.main import run_stage
    from mindling.train.run.stage import Stage

    options = with_settings(options)
    teacher = load_teacher(options)
    on_chats = holds_chats(options) if options.data_path else teacher.can_chat
    context, is_new = teacher.model.config.max_position_embeddings, not earlier_run(options)
    # A student copies whatever its teacher says, so the teacher is asked only what it has learned.
    if is_new and on_chats and not teacher.can_chat:
        raise MindlingError(
            "The data holds chats, but the teacher has not learned to chat. Run `mindling sft` on the teacher first, "
            "or distill on text."
        )
    if is_new and context < (options.max_seq_len or 0) and "max_seq_len" in options.given:
        raise MindlingError(
            f"The teacher knows only {context} positions. Lower --max_seq_len to that, or leave it out."
        )
    if is_new and context < (options.max_seq_len or 0):  # The built-in sample's own length.
        options = options.filled(max_seq_len=context)

    reverse = options.kl_direction == "reverse"
    stage = Stage(
        options=options,
        initial_model=lambda options: student_of(teacher, options, on_chats),
        kept_on_resume={"teacher": weights_fingerprint(teacher.model)},
        rows=Chats() if on_chats else Documents(options.text_key),
        longest_rows=context,
        built_in_rows=lambda: sample_rows("sft" if on_chats else "pretrain"),
        objective=lambda model: Distillation(model, teacher.model, options.alpha, options.temperature, reverse),
        write_sample=reply_to_a_question if on_chats else text_from_nothing,
        try_with="chat" if on_chats else "generate",
    )
    return run_stage(stage)  # This sets the run up, and then goes round the loop in loop.py.


def main(args: Sequence[str] | None = None) -> None:
    with clear_errors():
        distill(parse_options(DistillOptions, args))


if __name__ == "__main__":
    main()
