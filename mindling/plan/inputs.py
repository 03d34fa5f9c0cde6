"""What a step was made from, and what it would be made from now, both as parts of a run's identity."""

import glob
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindling.errors import MindlingError
from mindling.manifest import file_digest
from mindling.model.folder import load_model, weights_fingerprint
from mindling.plan.checking import rows_of
from mindling.plan.steps import Step
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.checkpoint.files import newest_whole, read_state
from mindling.train.data.files.hub import as_hub_path
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.files.paths import list_files
from mindling.train.data.rows.checking import reader_of
from mindling.train.data.rows.formats import AnyText
from mindling.train.options.settings import options_from
from mindling.train.run.data import RunData
from mindling.train.run.identity import CODE, INPUTS, code_files, data_digests, file_digests
from mindling.train.run.migration import changes_in_files

MODEL_SETTINGS = "settings of the starting model"


def recorded_inputs(step: Step) -> dict[str, Any]:
    """What a stage's own checkpoint says. Empty for any other step, and where there is no checkpoint."""
    identity = _identity_of(step)
    return {name: identity[name] for name in (*INPUTS.values(), CODE) if name in identity}


def present_inputs(step: Step, with_data: bool = True) -> dict[str, Any]:
    """Whatever is on a hub, or has been deleted, is left out, and so is known by its name alone."""
    found: dict[str, Any] = {}
    here = {key: name for key in ("model", "teacher", "tokenizer") if _exists(name := step.values.get(key, ""))}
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
        return data_digests(reader_of(open_inputs(options.data_path, options), AnyText(options.text_key), options))
    options = options_from(step.kind, step.values)
    if not all(file.is_file() for file in code_files(options)):
        return {}
    if options.val_path and not (_has_files(options.val_path) or as_hub_path(options.val_path)):
        return {}
    reader = RunData.open(options, rows_of(options)).reader if has_data else None
    # The digests of an earlier version may differ although the files are as they were.
    is_migrated = reader and step.result and changes_in_files(_identity_of(step), reader, step.result)
    return file_digests(options, None if is_migrated else reader)


def _identity_of(step: Step) -> dict[str, Any]:
    checkpoint = newest_whole(step.result, quiet=True) if step.trains and step.result else None
    return read_state(checkpoint)["identity"] if checkpoint else {}


def _exists(name: str) -> bool:
    return bool(name) and Path(name).expanduser().exists()


def _has_files(pattern: str) -> bool:
    with suppress(MindlingError):
        is_local = _exists(pattern) or (glob.has_magic(pattern) and "://" not in pattern)
        return is_local and bool(list_files(pattern, splits=False).files)
    return False
