"""Finding the folder that `--model` or `--tokenizer` names: a run, a checkpoint, a model folder or a Hub id."""

import re
from pathlib import Path

from mindling.errors import MindlingError

HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
TOKENIZER_FILES = ("config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.jinja")
SMALL_FILES = (*TOKENIZER_FILES, "*config.json", "training_record.json")
MODEL_FILES = (*SMALL_FILES, "*model*.safetensors", "*.safetensors.index.json")
PICKLED_FILES = ("pytorch_model*.bin", "pytorch_model.bin.index.json")


def locate(name: str | Path, flag: str = "--model", hub_files: tuple[str, ...] = MODEL_FILES) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        # `runs/typo` looks like a Hub id too, but a mistyped path should not reach the network.
        if re.fullmatch(HUB_ID, str(name)) and not (path.parent.is_dir() or path.parts[0] == "runs"):
            return _download(str(name), flag, hub_files)
        raise MindlingError(f"{flag} {name} does not exist. Give a run folder, a model folder or a Hub id (USER/NAME).")
    if (path / "model" / "config.json").is_file():
        return path / "model"
    checkpoints = checkpoint_folders(path)
    return checkpoints[-1] if checkpoints else path


def checkpoint_folders(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    folders = [path for path in (run / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=checkpoint_step)


def checkpoint_step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _download(repo_id: str, flag: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        # Subfolders hold other copies of a model: checkpoints, ONNX, the original format.
        return Path(snapshot_download(repo_id, allow_patterns=list(patterns), ignore_patterns="*/*"))
    except Exception as error:  # The client's errors share no base class across its HTTP libraries.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise MindlingError(
            f"{flag} {repo_id} is not a local path, and the Hub did not provide it ({reason}). "
            "Check the name, the network, and `hf auth login` for a private model."
        ) from error
