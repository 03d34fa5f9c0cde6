"""Uploading a model to ModelScope."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindling import hubs
from mindling.errors import MindlingError

LOG_IN = "Set MODELSCOPE_API_TOKEN to an access token from your ModelScope account."


def check_modelscope_login(name: str) -> bool | None:
    """Whether the repository is private, or None if it does not exist. This creates nothing."""
    api, repo_id = hubs.modelscope(), hubs.modelscope_id(name)
    with _explained_failures(name):
        api.whoami()
        return _is_private(api, repo_id)


def upload_to_modelscope(folder: Path, name: str, *, create_private: bool | None, stale: Collection[str]) -> str:
    """`create_private` is None for a repository that exists. Its `stale` files are deleted after the upload."""
    from modelscope_hub import get_default_config

    api, repo_id = hubs.modelscope(), hubs.modelscope_id(name)
    with _explained_failures(name):
        if create_private is not None:
            # Left to itself, the client's upload would create a public repository, and declare it Apache-2.0.
            api.create_repo(repo_id, "model", visibility="private" if create_private else "public", license="other")
        api.upload_folder(repo_id, "model", folder, commit_message="Upload a model with Mindling", use_cache=False)
        if create_private is None:
            api.delete_files(repo_id, "model", delete_patterns=sorted(stale))
    return f"{get_default_config().endpoint}/models/{repo_id}"


def _is_private(api: Any, repo_id: str) -> bool | None:
    from modelscope_hub import Visibility

    if not api.repo_exists(repo_id, "model"):
        return None
    return bool(api.get_repo(repo_id, "model").visibility == Visibility.PRIVATE)


@contextmanager
def _explained_failures(name: str) -> Iterator[None]:
    from modelscope_hub.errors import AuthenticationError

    try:
        yield
    except AuthenticationError as error:
        raise MindlingError(f"You are not logged in to ModelScope, or it rejected your token. {LOG_IN}") from error
    except Exception as error:  # The client's errors share no base class with its HTTP library's.
        advice = "Check the owner's name and the token." if hubs.was_refused(error) else "Check the network."
        raise MindlingError(f"ModelScope did not take {name} ({hubs.reason_of(error)}). {advice}") from error
