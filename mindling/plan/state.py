"""Where each step stands: it has finished only if its result was made from what it would be made from now."""

import glob
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindling.console import say
from mindling.errors import MindlingError
from mindling.manifest import file_digest
from mindling.model.folder import load_model, weights_fingerprint
from mindling.model.tensor_files import WEIGHT_FILES
from mindling.plan.checking import naming, open_data, saved_identity
from mindling.plan.ledger import PLACES, Entry, Ledger, is_same_place, settings_of
from mindling.plan.steps import Step
from mindling.synthesize.folder import SUMMARY
from mindling.text import share_or_times
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.checkpoint.files import newest_whole, read_state
from mindling.train.data.convert.cache import THIS_READER
from mindling.train.data.convert.kinds import DOCUMENT_SUFFIXES, UNREAD_DOCUMENTS, suffix_of
from mindling.train.data.files.hub import as_hub_path
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.files.paths import list_files
from mindling.train.data.rows.checking import reader_of
from mindling.train.data.rows.formats import AnyText
from mindling.train.options.length import Length
from mindling.train.options.settings import options_from, saved_settings
from mindling.train.options.stored import with_recipes_named
from mindling.train.progress import ResumeState
from mindling.train.run.identity import CODE, INPUTS, MAY_CHANGE, code_files, data_digests, file_digests
from mindling.train.run.migration import READER_VERSION, are_older, changes_in_files

# These change nothing in a result, so a step that has one need not be run again for them.
ABOUT_THE_LOGS = {"log_interval", "save_interval", "keep_checkpoints", "wandb_project"}
ABOUT_THE_LOGS |= {"use_wandb", "use_swanlab", "use_tensorboard"}
MODEL_SETTINGS = "settings of the starting model"
CHANGES = {
    INPUTS["data_path"]: "its data has changed",
    INPUTS["val_path"]: "its held-out data has changed",
    CODE: "the code of its rewards or tools has changed",
    MODEL_SETTINGS: "its starting model's config or chat template has changed",
}


def note_start(step: Step, ledger: Ledger) -> Entry:
    entry = ledger.steps.setdefault(step.name, Entry({}))
    entry.settings, entry.finished, entry.pushed_to = settings_of(step), False, None
    entry.inputs = present_inputs(step, with_data=not step.trains)  # A stage records its own.
    entry.inputs[READER_VERSION] = THIS_READER
    return entry


def note_end(step: Step, entry: Entry, budget: float | None) -> None:
    entry.inputs |= recorded_inputs(step)
    entry.finished, entry.digest, entry.cut_short_by = True, _digest_of_result(step), None
    if state := _state_if_cut_short(step):
        entry.cut_short_by = budget if budget and state.step > 1 else 0


def review(step: Step, ledger: Ledger, budget: float | None, redo_command: str) -> None:
    """An unfinished stage takes new values as `--resume` does. Any other change needs the user's word."""
    entry, is_in_place = ledger.steps[step.name], ledger.owns_result(step)
    entry.settings = with_recipes_named(entry.settings, settings_of(step))
    say(f"Comparing [{step.name}] with what it was made from.")
    with naming(step):
        digest = _digest_of_result(step) if is_in_place else None
        # A kill may come between a step's end and the note of it. But an export may have found a file in its place.
        if digest and not entry.digest and (entry.finished or step.command != "export"):
            note_end(step, entry, budget)
        in_checkpoint = recorded_inputs(step) if is_in_place and not entry.finished else {}
        then, now = entry.inputs | in_checkpoint, {}
        if entry.finished or in_checkpoint:
            was_mended = not entry.finished and step.values.get("data_was_mended")
            now = present_inputs(step, with_data=not (was_mended or _is_only_read_differently(step, entry)))
    flags = _changed_flags(entry, settings_of(step), then.keys() & now.keys())
    inputs = [name for name in now if then.get(name, now[name]) != now[name]]
    if entry.finished:
        refused = [*flags.values(), *map(_described, inputs)]
        if is_in_place and step.result and not (digest and digest == entry.digest):
            refused.append(f"{_main_file(step)} is {'not the one that it made' if digest else 'gone'}")
    else:
        refused = [_described(name) for name in inputs if name not in MAY_CHANGE]
        refused += [change for key, change in flags.items() if key not in step.values and _run_keeps(entry, key)]
    if refused:
        raise MindlingError(
            f"[{step.name}] has changed since it ran: {'; '.join(refused)}. Undo that change, or run this step and "
            f"the later ones again with `{redo_command} {step.name}`. Their old results are then kept in earlier/."
        )
    if entry.finished:
        entry.settings, entry.inputs = settings_of(step), then | now
    elif flags:
        say(f"[{step.name}] has changed since it stopped: {'; '.join(flags.values())}.")


def _is_only_read_differently(step: Step, entry: Entry) -> bool:
    """Whether an earlier reader finished the step, and nobody has touched its documents or folders since.

    The step's digests are of what that reader made of them, which cannot be made again.
    """
    result = _main_file(step)
    if not (entry.finished and result and result.exists()) or entry.inputs.get(READER_VERSION) == THIS_READER:
        return False
    listings = [list_files(pattern, splits=False) for pattern in step.data if _has_files(pattern)]
    files = [file for listing in listings for file in listing.files]
    # A folder's time changes when a file is added to it or removed. That of the plan's own changes with its results.
    folders = {file.parent for listing in listings if not listing.is_one_file for file in listing.files} - {Path()}
    has_documents = any(suffix_of(file) in DOCUMENT_SUFFIXES | UNREAD_DOCUMENTS.keys() for file in files)
    return bool(has_documents or folders) and are_older([*files, *folders], result)


def _changed_flags(entry: Entry, now: dict[str, Any], compared: set[str]) -> dict[str, str]:
    """A file whose content is `compared` may have any name."""

    def is_same(key: str, first: Any, second: Any) -> bool:
        if key in now and key in entry.settings and INPUTS.get(key) in compared:
            return True
        return is_same_place(first, second) if key in PLACES else bool(first == second)

    values = {key: (entry.settings.get(key), now.get(key)) for key in entry.settings | now}
    return {
        key: f"{key} was {_shown(first)}, and is now {_shown(second)}"
        for key, (first, second) in values.items()
        if not (is_same(key, first, second) or key == "end_by" or (entry.finished and key in ABOUT_THE_LOGS))
    }


def _run_keeps(entry: Entry, key: str) -> bool:
    """A resumed run takes a flag that is left out from its config.toml, unless it has never accepted that value."""
    saved = saved_settings(entry.result) if entry.result else {}
    is_path = key in (*INPUTS, "reward", "tools")  # The run saves those in full.
    return key in saved and (is_path or saved[key] == entry.settings[key])


def _described(name: str) -> str:
    return CHANGES.get(name, f"its {name} has changed")


def _shown(value: Any) -> str:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def _main_file(step: Step) -> Path | None:
    """It appears when the step ends, and all at once."""
    if step.result is None or step.values.get("format") == "gguf" or step.command == "eval":
        return step.result
    if step.command == "synthesize":  # The chats themselves are the user's to mend.
        return step.result / SUMMARY
    if step.command == "tokenizer":
        return step.result / "tokenizer.json"
    return (step.result / "model" if step.trains else step.result) / WEIGHT_FILES[0]


def _digest_of_result(step: Step) -> str | None:
    return file_digest(file) if (file := _main_file(step)) and file.is_file() else None


def _state_if_cut_short(step: Step) -> ResumeState | None:
    """None unless a deadline has ended the stage before the length and the time that it was given itself."""
    if not (step.trains and step.result and (checkpoint := newest_whole(step.result, quiet=True))):
        return None
    saved, now = saved_settings(step.result), ResumeState.from_json(read_state(checkpoint)["run"])
    length, done = Length.of_run(saved), (now.step, now.data.epochs_done, now.tokens)
    had_its_time = "max_minutes" in step.values and length.share_of_run(*done, now.seconds) >= 1
    lost_patience = now.evaluations_since_best >= saved.get("patience", math.inf)
    return None if length.share_of_plan(*done) >= 1 or had_its_time or lost_patience else now


def how_far_it_got(step: Step, entry: Entry) -> str | None:
    """For a stage that was cut short. Later steps may build on its model, but it has not finished."""
    if entry.cut_short_by is None:
        return None
    state = _state_if_cut_short(step)
    read = f", when it had read {share_or_times(state.data.epochs_done, 'its data')}" if state else ""
    if entry.cut_short_by:
        return f"The budget ended [{step.name}] early{read}. With a higher max_minutes, it goes on from there."
    return f"Its end_by ended [{step.name}] early{read}. With a later one or none, it goes on from there."


def recorded_inputs(step: Step) -> dict[str, Any]:
    """What a stage's own checkpoint says. Empty for any other step, and where there is no checkpoint."""
    identity = saved_identity(step)
    return {name: identity[name] for name in (*INPUTS.values(), CODE) if name in identity}


def present_inputs(step: Step, with_data: bool = True) -> dict[str, Any]:
    """Whatever is on a hub, or has been deleted, is left out, and so is known by its name alone."""
    found: dict[str, Any] = {}
    here = {key: name for key, name in step.models.items() if _exists(name)}
    if "model" in here:
        loaded = load_model(here["model"])
        settings = (loaded.folder / name for name in ("config.json", "generation_config.json", "chat_template.jinja"))
        found[INPUTS["model"]] = weights_fingerprint(loaded.model)
        found[INPUTS["tokenizer"]] = loaded.tokenizer.fingerprint
        found[MODEL_SETTINGS] = [file_digest(file) for file in settings if file.is_file()]
    if "teacher" in here:
        found[INPUTS["teacher"]] = weights_fingerprint(load_model(here["teacher"]).model)
    if "tokenizer" in here:
        found[INPUTS["tokenizer"]] = Tokenizer.load(here["tokenizer"]).fingerprint
    return found | (_present_files(step) if with_data else {})


def _present_files(step: Step) -> dict[str, Any]:
    """The data is opened as the step opens it, so only the files that it reads count."""
    has_data = any(map(_has_files, step.values.get("data_path", ())))
    if not step.trains:
        if not has_data:
            return {}
        options = step.kind(**step.values)
        inputs = open_inputs(options.data_path, options, splits=step.command != "eval")
        return data_digests(reader_of(inputs, AnyText(options.text_key), options))
    options = options_from(step.kind, step.values)
    if not all(file.is_file() for file in code_files(options)):
        return {}
    if options.val_path and not (_has_files(options.val_path) or as_hub_path(options.val_path)):
        return {}
    reader = open_data(step, options).reader if has_data else None
    # The digests of an earlier version may differ although the files are as they were.
    is_migrated = reader and step.result and changes_in_files(saved_identity(step), reader, step.result)
    return file_digests(options, None if is_migrated else reader)


def _exists(name: str) -> bool:
    return bool(name) and Path(name).expanduser().exists()


def _has_files(pattern: str) -> bool:
    with suppress(MindlingError):
        is_local = _exists(pattern) or (glob.has_magic(pattern) and "://" not in pattern)
        return is_local and bool(list_files(pattern, splits=False).files)
    return False
