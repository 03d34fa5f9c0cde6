"""Uploading a model to the Hugging Face Hub, or by way of `modelscope.py` to ModelScope."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from mindling.console import say, shell_command, warn
from mindling.errors import MindlingError
from mindling.exchange.hub_files import files_to_upload
from mindling.exchange.modelscope import check_modelscope_login, upload_to_modelscope
from mindling.hubs import MODELSCOPE, modelscope_id, status_of

LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that has write access."
# Left over from an earlier model in the same repository, these would be taken for the new one's.
OPTIONAL_FILES = {"curves.png", "chat_template.jinja", "special_tokens_map.json", "model.safetensors.index.json"}


def check_repo_id(repo_id: str) -> None:
    if repo_id.startswith(MODELSCOPE):
        modelscope_id(repo_id)
        return
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise MindlingError(f"{repo_id!r} is not a Hub id of the form USER/NAME. {error}") from error
    if "/" not in repo_id:
        raise MindlingError(f"The Hub id {repo_id!r} lacks its owner. Write it as USER/{repo_id}.")


def check_login(repo_id: str, *, private: bool = True) -> None:
    """Find out before hours of training whether the upload would be refused. This creates nothing on the Hub."""
    check_repo_id(repo_id)
    if repo_id.startswith(MODELSCOPE):
        _check_modelscope(repo_id, private)
        return
    api, owner = HfApi(), repo_id.partition("/")[0]
    with _explained_failures(repo_id):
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
        if repo_id.startswith(MODELSCOPE):
            return _push_to_modelscope(model, repo_id, private)
        _token()
        with files_to_upload(model, repo_id) as files, _explained_failures(repo_id):
            return _upload(files, repo_id, private)
    except MindlingError as error:
        raise MindlingError(f"{error}\nYour local files are unharmed. To retry:\n  {shell_command(retry)}") from error


def _check_modelscope(name: str, private: bool) -> bool:
    """Whether the repository exists."""
    if (is_private := check_modelscope_login(name)) is not None:
        _check_visibility(is_private, name, private)
    return is_private is not None


def _push_to_modelscope(model: str | Path, name: str, private: bool) -> str:
    exists = _check_modelscope(name, private)
    with files_to_upload(model, name) as files:
        _announce(files, name)
        stale = OPTIONAL_FILES - {file.name for file in files}
        return upload_to_modelscope(files[0].parent, name, create_private=None if exists else private, stale=stale)


def _announce(files: list[Path], repo_id: str) -> None:
    say(f"Uploading {len(files)} files ({sum(file.stat().st_size for file in files) / 1e6:,.1f} MB) to {repo_id}.")


def _upload(files: list[Path], repo_id: str, private: bool) -> str:
    api = HfApi()
    _open_repository(api, repo_id, private)
    _announce(files, repo_id)
    api.upload_folder(
        repo_id=repo_id,
        folder_path=files[0].parent,
        delete_patterns=sorted(OPTIONAL_FILES),
        commit_message="Upload a model with Mindling",
    )
    return f"{api.endpoint}/{repo_id}"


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
def _explained_failures(repo_id: str) -> Iterator[None]:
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
