"""The files of a Hugging Face model, from a folder or from the Hub."""

import json
import os
from collections.abc import Collection
from pathlib import Path

from megatron_ext.common.errors import InputError
from megatron_ext.common.files import read_small
from megatron_ext.tokenizer.base import MOST_MEBIBYTES


def _check_name(name: str) -> None:
    if name.startswith(("/", ".")) or name.endswith((".json", ".model")):
        raise InputError(f"{name}: no such folder or file")


def _not_on_hub(name: str, error: Exception) -> InputError:
    return InputError(
        f"{name} is neither a local folder nor to be had from the Hugging Face Hub "
        f"({type(error).__name__}); check the name, or download it and give the folder"
    )


def model_file(name_or_folder: str, file: str, along: Collection[str] = ()) -> Path | None:
    """A file of a local folder or of a repository on the Hugging Face Hub; None if it has no such file.

    If it has to be downloaded, those of `along` that the repository has are put beside it.
    """
    if os.path.isdir(name_or_folder):
        return Path(name_or_folder, file) if Path(name_or_folder, file).is_file() else None
    _check_name(name_or_folder)
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # The cache first: compute nodes often have no network, and a thousand ranks should not all ask the Hub.
        if cached := try_to_load_from_cache(name_or_folder, file):
            return Path(cached) if isinstance(cached, str) else None
        # The others first, since a later start that finds this file in the cache does not ask for them again.
        for other in along:
            model_file(name_or_folder, other)
        return Path(hf_hub_download(name_or_folder, file))
    except errors.RemoteEntryNotFoundError:
        return None
    except InputError:
        raise
    except Exception as error:  # its errors share no base class
        # A mirror may answer a missing file with a bare 404, which the library takes for a failed connection.
        if isinstance(cause := error.__cause__, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None
        raise _not_on_hub(name_or_folder, error) from None


def model_folder(name_or_folder: str, patterns: Collection[str]) -> Path:
    """A local folder with a model's files that match `patterns`. With no network, it is what the cache holds."""
    if os.path.isdir(name_or_folder):
        return Path(name_or_folder)
    _check_name(name_or_folder)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name_or_folder, allow_patterns=list(patterns)))
    except Exception as error:  # its errors share no base class
        raise _not_on_hub(name_or_folder, error) from None


def read_json_object(path: Path) -> dict:
    try:
        content = json.loads(read_small("", path, MOST_MEBIBYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content
