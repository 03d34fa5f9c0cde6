"""Learn from a larger model: `accelerate launch train/distill.py --model STUDENT --teacher RUN --data_path FILE`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from mindling.program import clear_errors
from mindling.sample import sample_rows
from mindling.train.options import DistillOptions
from mindling.train.options.settings import parse_options, with_settings


def distill(options: DistillOptions) -> Path:
    """Distillation, on text or on chats. Run to the end, and return the run folder."""
    # These load torch, which `--help` should not wait for.
    from mindling.model.folder import weights_fingerprint
    from mindling.train.answers.quiz import Quiz
    from mindling.train.data.rows.chats import Chats
    from mindling.train.data.rows.documents import Documents
    from mindling.train.data.rows.formats import holds_chats
    from mindling.train.objectives.distillation import Distillation
    from mindling.train.report.samples import reply_to_a_question, text_from_nothing
    from mindling.train.run.folder import earlier_run
    from mindling.train.run.initial_model import student_of
    from mindling.train.run.main import run_stage
    from mindling.train.run.stage import Stage
    from mindling.train.run.teacher import load_teacher, refuse_what_the_teacher_lacks

    options = with_settings(options)
    earlier = earlier_run(options)
    teacher = load_teacher(options, earlier.copy_of_teacher(options.teacher) if earlier else None)
    on_chats = holds_chats(options) if options.data_path else teacher.can_chat
    context, is_new = teacher.model.config.max_position_embeddings, earlier is None
    if is_new:
        refuse_what_the_teacher_lacks(options, on_chats, teacher.can_chat, context)
    if is_new and context < (options.max_seq_len or 0):  # The built-in sample's own length.
        options = options.filled(max_seq_len=context)

    reverse = options.kl_direction == "reverse"
    stage = Stage(
        options=options,
        initial_model=lambda options: student_of(teacher, options, on_chats),
        teacher=teacher,
        kept_on_resume={"teacher": weights_fingerprint(teacher.model)},
        rows=Chats() if on_chats else Documents(options.text_key),
        learns_to_think=bool(teacher.chat_format and teacher.chat_format.switch),
        longest_rows=context,
        built_in_rows=lambda: sample_rows("sft" if on_chats else "pretrain"),
        objective=lambda model: Distillation(model, teacher.model, options.alpha, options.temperature, reverse),
        exam=partial(Quiz.on, options.fixed_answers) if on_chats else None,
        write_sample=reply_to_a_question if on_chats else text_from_nothing,
        try_with="chat" if on_chats else "generate",
    )
    return run_stage(stage)  # This sets the run up, and then goes round the loop in loop.py.


def main(args: Sequence[str] | None = None) -> None:
    with clear_errors():
        distill(parse_options(DistillOptions, args))


if __name__ == "__main__":
    main()
