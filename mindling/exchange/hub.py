"""Uploading a model to the Hugging Face Hub or to ModelScope."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi, ModelInfo, get_token, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from mindling.console import say, shell_command, warn
from mindling.errors import MindlingError
from mindling.exchange.destination import check_weights_fit
from mindling.exchange.model_card import is_poor, model_card
from mindling.files import atomic_write, read_json
from mindling.hubs import HUB_ID, MODELSCOPE, modelscope, modelscope_id, reason_of, status_of, was_refused
from mindling.locate import VERDICT
from mindling.model.folder import LoadedModel, load_model, save_model, stored_dtype
from mindling.model.function import refuse_edited

LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that has write access."
COMMIT = "Upload a model with Mindling"
# Left over from an earlier model in the same repository, these would be taken for the new one's.
OPTIONAL_FILES = {"curves.png", "chat_template.jinja", "special_tokens_map.json", "model.safetensors.index.json"}
CURVES = "curves.png"
CARD = "README.md"
# Only these of a stage's record are uploaded, so that nothing else can leave by accident.
PUBLIC_FACTS = (
    *("stage", "steps", "last_step", "tokens", "averaged", "held_out", "figures", "verdict"),
    *("optimizer", "learning_rate", "max_seq_len", "rope_scaling_factor", "lora_rank"),
    *("chats", "fixed_answers", "mostly_thinks", "base_context", "base_fingerprint"),
)


def check_repo_id(repo_id: str) -> None:
    if repo_id.startswith(MODELSCOPE):
        modelscope_id(repo_id)
        return
    try:
        hf_hub_url(repo_id, "config.json")  # It sends nothing, but checks the id by the Hub's rules.
    except HFValidationError as error:
        raise MindlingError(f"{repo_id!r} is not a Hub id of the form USER/NAME. {error}") from error
    if "/" not in repo_id:
        raise MindlingError(f"The Hub id {repo_id!r} lacks its owner. Write it as USER/{repo_id}.")


def check_login(repo_id: str, *, private: bool = True) -> None:
    """Find out before hours of training whether the upload would be refused. This creates nothing on the Hub."""
    check_repo_id(repo_id)
    if repo_id.startswith(MODELSCOPE):
        _check_modelscope_login(repo_id, private)
        return
    api, owner = HfApi(), repo_id.partition("/")[0]
    with _hub_failures(repo_id):
        account = api.whoami(token=_token())
        role = account.get("auth", {}).get("accessToken", {}).get("role")
        if role == "read":
            raise MindlingError(f"Your Hub token can only read. {LOG_IN}")
        owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
        # A fine-grained token may hide the organizations that it can write to.
        if role != "fineGrained" and owner.lower() not in map(str.lower, owners):
            raise MindlingError(f"You are logged in as {owners[0]}, who cannot write to {owner}. Use {owners[0]}/NAME.")
        if existing := _find_repository(api, repo_id):
            _check_visibility(bool(existing.private), repo_id, private)


def push_model(model: str | Path, repo_id: str, *, private: bool = True) -> str:
    """Upload in one commit, so that the repository never holds half a model. Return its address."""
    check_repo_id(repo_id)
    retry = ["mindling", "push", "--model", str(model), "--repo_id", repo_id, *([] if private else ["--public"])]
    try:
        return (_push_to_modelscope if repo_id.startswith(MODELSCOPE) else _push_to_hub)(model, repo_id, private)
    except MindlingError as error:
        raise MindlingError(f"{error}\nYour local files are unharmed. To retry:\n  {shell_command(retry)}") from error


def _push_to_hub(model: str | Path, repo_id: str, private: bool) -> str:
    _token()
    with files_to_upload(model, repo_id) as files, _hub_failures(repo_id):
        api = HfApi()
        _open_repository(api, repo_id, private)
        _announce(files, repo_id)
        api.upload_folder(
            repo_id=repo_id, folder_path=files[0].parent, delete_patterns=sorted(OPTIONAL_FILES), commit_message=COMMIT
        )
    return f"{api.endpoint}/{repo_id}"


def _announce(files: list[Path], repo_id: str) -> None:
    say(f"Uploading {len(files)} files ({sum(file.stat().st_size for file in files) / 1e6:,.1f} MB) to {repo_id}.")


def _open_repository(api: HfApi, repo_id: str, private: bool) -> None:
    """Create the repository, or else check the one that exists."""
    try:
        api.create_repo(repo_id, private=private)
    except HfHubHTTPError as error:
        # A token for a single repository is forbidden to create any, even the one that it may write to.
        may_exist = status_of(error) in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN)
        if not (may_exist and (existing := _find_repository(api, repo_id))):
            raise
        _check_visibility(bool(existing.private), repo_id, private)


def _find_repository(api: HfApi, repo_id: str) -> ModelInfo | None:
    try:
        return api.model_info(repo_id, timeout=30)
    except HfHubHTTPError as error:
        if status_of(error) != HTTPStatus.NOT_FOUND:
            raise
        return None


def _check_visibility(is_private: bool, repo_id: str, private: bool) -> None:
    if private and not is_private:
        raise MindlingError(
            f"{repo_id} already exists and is public, so everyone would see this model. Choose another name, make "
            "the repository private in its settings, or publish with `mindling push --public`."
        )
    if is_private and not private:
        warn(f"{repo_id} already exists and stays private, as does its history. Make it public in its settings.")


def _token() -> str:
    if token := get_token():
        return token
    raise MindlingError(f"You are not logged in to the Hub. {LOG_IN}")


@contextmanager
def _hub_failures(repo_id: str) -> Iterator[None]:
    try:
        yield
    except MindlingError:
        raise
    except Exception as error:  # The client's errors share no base class across its HTTP libraries.
        if status_of(error) == HTTPStatus.UNAUTHORIZED:
            raise MindlingError(f"The Hub rejected your token (401). {LOG_IN}") from error
        if status_of(error) == HTTPStatus.FORBIDDEN:
            raise MindlingError(
                f"The Hub forbids writing to {repo_id} (403). Check the owner's name, that the token has write "
                "access, and that the account has storage left."
            ) from error
        reason = " ".join(str(error.__cause__ or error).split()).replace(_token(), "***") or type(error).__name__
        raise MindlingError(f"The connection to the Hub failed ({reason}). Check the network.") from error


def _check_modelscope_login(name: str, private: bool) -> bool:
    """Whether the repository exists."""
    api, repo_id = modelscope(), modelscope_id(name)  # If the client is missing, this says how to install it.
    from modelscope_hub import Visibility

    with _modelscope_failures(name):
        api.whoami()
        if not api.repo_exists(repo_id, "model"):
            return False
        is_private = api.get_repo(repo_id, "model").visibility == Visibility.PRIVATE
    _check_visibility(is_private, name, private)
    return True


def _push_to_modelscope(model: str | Path, name: str, private: bool) -> str:
    exists = _check_modelscope_login(name, private)
    from modelscope_hub import get_default_config

    api, repo_id = modelscope(), modelscope_id(name)
    with files_to_upload(model, name) as files, _modelscope_failures(name):
        _announce(files, name)
        if not exists:
            # Left to itself, the client's upload would create a public repository, and declare it Apache-2.0.
            api.create_repo(repo_id, "model", visibility="private" if private else "public", license="other")
        api.upload_folder(repo_id, "model", files[0].parent, commit_message=COMMIT, use_cache=False)
        if exists:
            api.delete_files(repo_id, "model", delete_patterns=sorted(OPTIONAL_FILES - {file.name for file in files}))
    return f"{get_default_config().endpoint}/models/{repo_id}"


@contextmanager
def _modelscope_failures(name: str) -> Iterator[None]:
    from modelscope_hub.errors import AuthenticationError

    try:
        yield
    except AuthenticationError as error:
        raise MindlingError(
            "You are not logged in to ModelScope, or it rejected your token. "
            "Set MODELSCOPE_API_TOKEN to an access token from your ModelScope account."
        ) from error
    except Exception as error:  # The client's errors share no base class with its HTTP library's.
        advice = "Check the owner's name and the token." if was_refused(error) else "Check the network."
        raise MindlingError(f"ModelScope did not take {name} ({reason_of(error)}). {advice}") from error


@contextmanager
def files_to_upload(model: str | Path, repo_id: str) -> Iterator[list[Path]]:
    """Yield the files, in a temporary folder. They are written afresh, so nothing else in a run can leave."""
    loaded = load_model(model)
    refuse_edited(loaded.model.config, "push this model")
    loaded = replace(loaded, stages=[_without_local_paths(stage) for stage in _with_verdict(loaded)])
    if is_poor(loaded.stages):
        warn("Its training run found this model poor, and the card says so.")
    dtype, curves = stored_dtype(loaded.folder), _find_curves(loaded.folder)
    check_weights_fit(loaded.model, dtype)
    with TemporaryDirectory(prefix="mindling-push-") as temporary:
        upload = Path(temporary) / "upload"
        with atomic_write(upload) as folder:
            save_model(folder, loaded.model, loaded.tokenizer, loaded.stages, dtype, loaded.own_sampling)
            if curves is not None:
                shutil.copyfile(curves, folder / CURVES)
            card = model_card(loaded, repo_id, has_curves=curves is not None)
            (folder / CARD).write_text(card, encoding="utf-8", newline="\n")
        yield sorted(upload.iterdir())


def _with_verdict(loaded: LoadedModel) -> list[dict[str, Any]]:
    """A run of 0.1.0 has its verdict only beside the model, and not in the model's record."""
    file = loaded.folder.parent / VERDICT
    if not (loaded.stages and loaded.folder.name in ("model", "adapter") and file.is_file()):
        return loaded.stages
    verdict = {name: value for name, value in read_json(file).items() if name in ("is_poor", "finding")}
    return [*loaded.stages[:-1], {"verdict": verdict} | loaded.stages[-1]]


def _without_local_paths(stage: dict[str, Any]) -> dict[str, Any]:
    public = {name: stage[name] for name in PUBLIC_FACTS if name in stage}
    public["data"] = [_last_part(file) for file in stage.get("data", [])]
    public["base"] = stage.get("base") if _is_hub_id(str(stage.get("base"))) else None
    for key in ("written_by", "taught_by"):
        if key in stage:
            public[key] = [name if _is_hub_id(name) else _last_part(name) for name in stage[key]]
    return public


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(HUB_ID, name)) and not Path(name).exists()


def _last_part(path: str) -> str:
    return PureWindowsPath(path).name  # A Windows path ends a folder's name at either kind of slash.


def _find_curves(folder: Path) -> Path | None:
    folder = folder.resolve()
    run = folder.parent if folder.name in ("model", "adapter", "best") else folder
    if run.parent.name == "checkpoints":
        run = run.parent.parent
    return run / CURVES if (run / CURVES).is_file() else None
