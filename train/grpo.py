"""Learn from rewards: `accelerate launch train/grpo.py --model RUN --data_path prompts.jsonl`."""

from collections.abc import Sequence
from pathlib import Path

from mindling.program import clear_errors
from mindling.sample import sample_rows
from mindling.train.options import GRPOOptions
from mindling.train.options.settings import parse_options, with_settings


def grpo(options: GRPOOptions) -> Path:
    """Group relative policy optimization. Run to the end, and return the run folder."""
    # These load torch, which `--help` should not wait for.
    from mindling.train.data.rows.tasks import Tasks
    from mindling.train.guard.rules import RewardGuard
    from mindling.train.objectives.policy import Policy
    from mindling.train.report.samples import reply_to_a_question
    from mindling.train.rollout.rewards import Rewards, refuse_long_answers
    from mindling.train.rollout.source import RolloutSource
    from mindling.train.rollout.user_code import Tools, UserCode, with_absolute_file
    from mindling.train.run.initial_model import InitialModel, model_to_tune
    from mindling.train.run.main import run_stage
    from mindling.train.run.stage import Stage

    options, code = with_settings(options), UserCode()
    rewards, tools = Rewards(options, code), Tools(options.tools, code)
    reward, tool_names = (tuple(map(with_absolute_file, specs)) for specs in (rewards.specs, options.tools))
    options = options.filled(reward=reward, tools=tool_names)

    def initial_model(options: GRPOOptions) -> InitialModel:
        initial = model_to_tune(options)
        assert initial.tokenizer is not None
        refuse_long_answers(reward, rewards.tasks, initial.tokenizer, options.max_new_tokens)
        return initial

    stage = Stage(
        options=options,
        initial_model=initial_model,
        needs_initial_weights=options.kl_beta > 0,  # They are the reference.
        kept_on_resume={
            "--reward": rewards.names,
            "--reward_weights": rewards.weights,
            "--num_generations": options.num_generations,
        },
        rows=Tasks(rewards.needs_answer, bool(rewards.users), tools.descriptions, options.thinking),
        built_in_rows=lambda: sample_rows("grpo"),
        # The batches are not read from the file, but written by the model: see rollout/source.py.
        source=lambda stream, objective: RolloutSource(stream, objective.model, rewards, tools, options),
        held_out=RolloutSource.held_out,
        guard=RewardGuard,
        objective=lambda model: Policy(model, options, rewards.names),
        write_sample=reply_to_a_question,
        try_with="chat",
    )
    return run_stage(stage)  # This sets the run up, and then goes round the loop in loop.py.


def main(args: Sequence[str] | None = None) -> None:
    with clear_errors():
        grpo(parse_options(GRPOOptions, args))


if __name__ == "__main__":
    main()
