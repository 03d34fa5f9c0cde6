"""Judging rewards by a sample of the data: which one suits its answers, and which can never be earned."""

from collections.abc import Sequence

from mindling.console import say
from mindling.errors import MindlingError
from mindling.sample import sample_rows
from mindling.text import counted, words_of
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.rows.checking import FIT_SAMPLE_BYTES, check_sources, reader_of
from mindling.train.data.rows.tasks import Task, Tasks
from mindling.train.options import GRPOOptions
from mindling.train.rollout.answers import is_formula, is_number, last_number
from mindling.train.rollout.built_in_rewards import answers_of

LONGEST_SHORT_ANSWER, MOSTLY = 30, 0.9


def sample_tasks(options: GRPOOptions) -> list[Task]:
    if not options.data_path:
        return [Tasks().parse(row) for row in sample_rows("grpo")]
    reader = reader_of(open_inputs(options.data_path, options), Tasks(passes_keys_on=True), options)
    check_sources(reader)
    return list(reader.sample(FIT_SAMPLE_BYTES))


def suited_reward(tasks: Sequence[Task]) -> str:
    answers = [answer for task in tasks if task.answer is not None for answer in answers_of(task)]
    if not answers:
        raise MindlingError(
            "The rows have no answers to reward. Name their key with --columns answer=KEY, or choose a --reward that "
            "needs none, such as FILE.py:FUNCTION."
        )
    if sum(is_number(answer) or is_formula(answer) for answer in answers) >= MOSTLY * len(answers):
        say("Reward     final_number, since the answers are numbers. --reward chooses another.")
        return "final_number"
    long = [answer for answer in answers if len(words_of(answer)) > LONGEST_SHORT_ANSWER]
    if 2 * len(long) > len(answers):
        raise MindlingError(
            f"The answers are long texts, which no reply would match word for word, such as {long[0][:60]!r}. If each "
            "ends in its result, pass --reward final_number. Otherwise name a key with short answers in --columns "
            "answer=KEY, write a --reward FILE.py:FUNCTION, or train on these rows with `mindling sft`."
        )
    say("Reward     exact_answer, since the answers are short texts. --reward chooses another.")
    return "exact_answer"


def refuse_unearnable(rewards: Sequence[str], tasks: Sequence[Task], options: GRPOOptions) -> None:
    if "final_number" in rewards:
        lost = [
            task
            for task in tasks
            if task.answer is not None
            and not any(is_formula(answer) or last_number(answer) is not None for answer in answers_of(task))
        ]
        _refuse_most(lost, tasks, "final_number", "has no number", "Use --reward exact_answer, or leave --reward out")
    if "tool_call" in rewards and not (options.tools or any(task.prompt.tools for task in tasks)):
        raise MindlingError("No reply can earn --reward tool_call, since the rows offer no tools. Pass --tools.")
    if "thinking_format" in rewards and options.thinking is False:
        raise MindlingError("No reply can earn --reward thinking_format under --no_thinking. Leave one of them out.")


def refuse_long_answers(rewards: Sequence[str], tasks: Sequence[Task], tokenizer: Tokenizer, most_tokens: int) -> None:
    for reward in sorted({"exact_answer", "contains_answer"} & set(rewards)):
        lost = [task for task in tasks if min(map(len, tokenizer.encode_batch(answers_of(task)))) > most_tokens]
        _refuse_most(lost, tasks, reward, f"has over {most_tokens} tokens", "Raise --max_new_tokens")


def _refuse_most(lost: Sequence[Task], tasks: Sequence[Task], reward: str, why: str, cure: str) -> None:
    if not lost:
        return
    finding = (
        f"No reply can earn --reward {reward} on {len(lost):,} of the {counted(len(tasks), 'row')} checked, where the "
        f"answer {why}, as in {answers_of(lost[0])[0][:60]!r}."
    )
    if 2 * len(lost) > len(tasks):
        raise MindlingError(f"{finding} {cure}.")
    say(finding)
