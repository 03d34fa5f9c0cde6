"""Learn from a larger model: `accelerate launch train/distill.py --model STUDENT --teacher RUN --data_path FILE`."""

from collections.abc import Sequence
from pathlib import Path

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
    from mindling.train.run.main import run_stage
    from mindling.train.run.resolve import absolute
    from mindling.train.run.resuming import earlier_run
    from mindling.train.run.stage import Stage
    from mindling.train.run.teacher import fitted_to_teacher, load_teacher, student_of

    options = with_settings(options)
    teacher = load_teacher(options)
    on_chats = holds_chats(options) if options.data_path else teacher.can_chat
    if not earlier_run(options):
        options = fitted_to_teacher(options, teacher, on_chats)
    reverse = options.kl_direction == "reverse"
    stage = Stage(
        options=options.filled(teacher=absolute(str(options.teacher))),
        initial_model=lambda options: student_of(teacher, options, on_chats),
        kept_on_resume={"teacher": weights_fingerprint(teacher.model)},
        rows=Chats() if on_chats else Documents(options.text_key),
        longest_rows=teacher.model.config.max_position_embeddings,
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
