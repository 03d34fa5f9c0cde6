"""Checking where an export may be written, before any work is done."""

from pathlib import Path

from mindling.errors import MindlingError

MODEL_FOLDER_FILES = {
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "training_record.json",
}


def claim_file(path: Path, flag: str, *, overwrite: bool) -> Path:
    """The absolute path of a file that may be written."""
    target = path.expanduser().resolve()
    if target.is_dir():
        raise MindlingError(f"{flag} {path} is a folder. Name a file, such as {path / 'model.gguf'}.")
    if target.exists() and not overwrite:
        raise MindlingError(f"{path} already exists. Choose another {flag}, or pass --overwrite to replace it.")
    return target


def claim_folder(path: Path, flag: str, *, overwrite: bool) -> Path:
    """The absolute path of a model folder that may be written. Writing it replaces everything inside."""
    target = path.expanduser().resolve()
    if not target.exists():
        return target
    if not target.is_dir():
        raise MindlingError(f"{flag} {path} is a file, but a model is a folder. Choose another {flag}.")
    names = {entry.name for entry in target.iterdir()}
    if others := sorted(names - MODEL_FOLDER_FILES):
        raise MindlingError(
            f"{path} already exists and holds more than a model ({', '.join(others[:3])}), which even --overwrite "
            f"will not delete. Choose another {flag}."
        )
    if names and not overwrite:
        raise MindlingError(f"{path} already exists. Choose another {flag}, or pass --overwrite to replace it.")
    return target
