"""Finds a model's optional files, and tells a file that is absent from one that cannot be fetched.

transformers and sentence-transformers treat a failed download as an absent file, and go on with their
defaults.
"""

import json
import os
from contextlib import suppress
from typing import Any

from ptekit.exir_ext.errors import UsageError, first_line


def optional_file(name: str, file: str) -> str | None:
    """Returns the path of a file in a model's folder or on the hub, or None if there is no such file."""
    if os.path.isdir(name):
        path = os.path.join(name, file)
        if os.path.lexists(path) and not os.path.isfile(path):
            raise UsageError(f"cannot read {path}: it is a folder or a broken link")
        return path if os.path.isfile(path) else None

    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(name, file)
    except Exception as error:
        if _is_not_found(error):
            # This caches the list of the model's files, which a later export can then read offline.
            with suppress(Exception):
                huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "modules.json"])
            return None
        if _is_cached_as_absent(name, file):
            return None
        errors = huggingface_hub.errors
        if isinstance(error, errors.HFValidationError | errors.RepositoryNotFoundError):
            raise UsageError(
                f"cannot load hf:{name}: it is no folder, and the hub gives no such model: "
                f"{first_line(error)}"
            ) from error
        raise UsageError(
            f"cannot tell whether hf:{name} has a {file}, which would change its results: "
            f"{first_line(error.__cause__ or error)}\nConnect to the hub, or give the model as a folder."
        ) from error


def _is_not_found(error: Exception) -> bool:
    """Says whether the hub answered that the file does not exist.

    A mirror may answer with a plain 404, which the hub's library gives as the cause of another error.
    """
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

    cause = error.__cause__
    if isinstance(error, LocalEntryNotFoundError) and isinstance(cause, HfHubHTTPError):
        return cause.response.status_code == 404
    return isinstance(error, RemoteEntryNotFoundError)


def _is_cached_as_absent(name: str, file: str) -> bool:
    """Says whether the local cache knows that the model has no such file."""
    import huggingface_hub

    with suppress(Exception):
        # The result is a path for a cached file, a marker for one that the hub lacked, and otherwise None.
        cached = huggingface_hub.try_to_load_from_cache(name, file)
        if cached is not None:
            return not isinstance(cached, str)
        return all(entry.path != file for entry in huggingface_hub.get_cached_repo_tree(name))
    return False


def json_in(name: str, file: str) -> Any:
    """Returns the contents of an optional JSON file, or None if there is no such file."""
    path = optional_file(name, file)
    if not path:
        return None
    try:
        with open(path, encoding="utf-8") as contents:
            return json.load(contents)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {file} of hf:{name}: {first_line(error)}") from error


def location_of(name: str, subfolder: str) -> str:
    """Returns a name or a folder from which transformers can load what a model keeps in a subfolder."""
    if not subfolder:
        return name
    if os.path.isdir(name):
        return os.path.join(name, subfolder)

    import huggingface_hub

    return os.path.join(huggingface_hub.snapshot_download(name, allow_patterns=f"{subfolder}/*"), subfolder)
