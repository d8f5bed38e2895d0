"""Our part of a checkpoint: one JSON file with the run's state, and a checksum of every other file."""

import json
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import xxhash

from megatron_ext.checkpoint import local_copies
from megatron_ext.checkpoint.earlier_flags import with_later_flags
from megatron_ext.checkpoint.recipe import Recipe
from megatron_ext.common.errors import InputError
from megatron_ext.common.objects import remembering
from megatron_ext.common.places import Place, reading
from megatron_ext.common.versions import is_readable
from megatron_ext.config import schema
from megatron_ext.config.batch_flags import Point
from megatron_ext.config.flag import spell
from megatron_ext.tokenizer import Tokenizer, stored_flags

VERSION = 5
FILE = "megatron_ext.json"
TOKENIZER_FOLDER = "tokenizer"
# The small files of the Hugging Face model that a run began from, which its export gives back.
HF_ASSETS_FOLDER = "hugging_face"
# In a checkpoint that was saved to a store: the checksum of each box, so that a load needs to fetch it only once.
BOX_CHECKSUMS = "box_checksums.json"
_MOST_HEADS = 4


class Damaged(Exception):
    """A checkpoint is not as it was written."""

    # Which one, where the code that finds it may be reading several.
    folder: Place | None = None


@dataclass(frozen=True)
class Manifest:
    # The resolved value of every flag, by field name.
    flags: dict[str, Any]
    vocab: int
    # Its kind, size, fingerprint and description.
    tokenizer: dict[str, Any]
    # The fields of `Progress`. None for imported weights, which belong to no run.
    progress: dict[str, Any] | None = None
    has_optimizer: bool = False
    run_id: str = ""
    # The id of the job that saved it, under SLURM or Ray.
    slurm_job: str = ""
    # Each other file's size and XXH3-64.
    files: dict[str, tuple[int, str]] = field(default_factory=dict)
    # Of the file that this was read from.
    version: int = VERSION
    # As `plugin_records` describes them.
    plugins: dict[str, dict[str, Any]] = field(default_factory=dict)
    # For whoever lacks those plugins. 0 if it is not recorded.
    parameters: int = 0
    # By split, the sources and weights that the run's validation and test losses are taken on.
    mixtures: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    # Of a branch: the `run_id`, `iteration` and `path` of the checkpoint that it began from.
    parent: dict[str, Any] | None = None
    # Of an average: the paths of the checkpoints in it.
    averaged: list[str] = field(default_factory=list)
    # From version 3. Why it is kept, as a `retention.Kept`.
    kept: str = ""
    # Of the job that saved it: where its relative paths start, and the digest of its flags.
    working_folder: str = ""
    command: str = ""
    # Every range of tokens that the run has held out, as `data.ranges` describes them.
    held_out: list[dict[str, Any]] = field(default_factory=list)
    # By its identity, the path of each source that the run has trained on.
    trained: dict[str, str] = field(default_factory=dict)
    # The `lineage` of the checkpoint whose weights the run began with.
    ancestors: list[str] = field(default_factory=list)
    # From version 4. Of the chats that the model has learned: the fields of `token_file.Chats`.
    chats: dict[str, Any] | None = None
    # From version 5. The fields of `Recipe`, and those of `data.excluded.Excluded`.
    recipe: dict[str, Any] | None = None
    excluded: dict[str, Any] | None = None

    @property
    def own_id(self) -> str:
        """Of its run, or of weights that belong to none."""
        return self.run_id or self.content_id

    @property
    def content_id(self) -> str:
        """It tells apart two checkpoints that a run has saved under one name."""
        return checksum(json.dumps(sorted(self.files.items())).encode())[1]

    @property
    def lineage(self) -> list[str]:
        """Ids of the runs, and of the imported weights, that these weights descend from."""
        return sorted({self.own_id, *self.ancestors, *([self.parent["run_id"]] if self.parent else [])})

    @property
    def needed_plugins(self) -> list[str]:
        return [name for name, plugin in self.plugins.items() if plugin["needed"]]

    def read_recipe(self) -> Recipe | None:
        return Recipe.from_json(self.recipe) if self.recipe else None

    @property
    def began(self) -> Point:
        """Where its length and its schedule count from."""
        return Point(*self.recipe["began"]) if self.recipe else Point()

    def value(self, name: str) -> Any:
        return tuple(value) if isinstance(value := self.flags[name], list) else value

    def section(self, kind: Any) -> Any:
        return kind(**{name: self.value(name) for name in schema.names_in(kind)})

    def local_folder(self, folder: Place, name: str) -> Path:
        """One of the checkpoint's subfolders, or a copy of it if that is in a store."""
        if isinstance(folder, Path):
            return folder / name
        files = {file[len(name) + 1 :]: sums for file, sums in self.files.items() if file.startswith(f"{name}/")}
        copy, wrong = local_copies.fetch(folder / name, files)
        if wrong:
            raise Damaged(f"{name}/{wrong} is missing, or fails its checksum")
        return copy

    def tokenizer_flags(self, folder: Place) -> schema.TokenizerFlags:
        kind, size = self.tokenizer["kind"], self.tokenizer["size"]
        return stored_flags(kind, size, self.local_folder(folder, TOKENIZER_FOLDER), self.flags["eod_token"])

    def hf_assets(self, folder: Place) -> dict[str, bytes]:
        """By their names in the Hugging Face model."""
        local, prefix = self.local_folder(folder, HF_ASSETS_FOLDER), f"{HF_ASSETS_FOLDER}/"
        names = (name.removeprefix(prefix) for name in self.files if name.startswith(prefix))
        return {name: (local / name).read_bytes() for name in names}

    def dumps(self) -> bytes:
        content = asdict(replace(self, version=VERSION))
        return json.dumps(content | {"checksum": _own_checksum(content)}, indent=1).encode() + b"\n"


def tokenizer_fields(tokenizer: Tokenizer) -> dict[str, Any]:
    fields = {"kind": tokenizer.kind, "size": tokenizer.size, "fingerprint": tokenizer.fingerprint}
    return fields | {"description": tokenizer.describe()}


def checksum(content: bytes) -> tuple[int, str]:
    return len(content), xxhash.xxh3_64_hexdigest(content)


def _own_checksum(content: dict[str, Any]) -> str:
    return checksum(json.dumps(content, sort_keys=True).encode())[1]


def read(folder: Place) -> Manifest:
    """Also verifies the tokenizer. Every rank calls this, so it leaves the other files to `verify`."""
    try:
        content = json.loads((folder / FILE).read_bytes())
        if content.pop("checksum") != _own_checksum(content):
            raise ValueError
    except FileNotFoundError:
        raise Damaged(f"{FILE} is missing") from None
    except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
        raise Damaged(f"{FILE} fails its checksum") from None
    if not is_readable(version := content["version"], VERSION):
        raise InputError(
            f"{folder} has format version {version}, and this release reads up to {VERSION}; upgrade megatron-ext"
        )
    if unknown := _unknown_settings(content):
        raise InputError(f"{folder} has settings that this release lacks: {', '.join(unknown)}; upgrade megatron-ext")
    content["flags"] = with_later_flags(content["flags"])
    manifest = Manifest(**content)
    if isinstance(folder, Path):
        verify(folder, manifest, [name for name in manifest.files if name.startswith(TOKENIZER_FOLDER)])
    else:
        manifest.local_folder(folder, TOKENIZER_FOLDER)
    return manifest


def _unknown_settings(content: dict[str, Any]) -> list[str]:
    """Passed over, any of them could make this another model or another run."""
    unknown = sorted(content.keys() - {known.name for known in fields(Manifest)})
    has_plugins_rule = any("state" in record for record in content.get("plugins", {}).values())
    for name, value in content["flags"].items():
        if name not in schema.FLAGS:
            unknown.append(spell(name))
        elif (flag := schema.FLAGS[name]).choices and not (name == "optimizer" and has_plugins_rule):
            words = value if flag.many else [value]
            unknown += [f"{spell(name)} {word}" for word in words if word not in (*flag.choices, flag.default)]
    return unknown


@remembering()
def check_sizes(folder: Place, manifest: Manifest, names: Collection[str]) -> None:
    if len(names) > _MOST_HEADS:
        folder.is_dir()  # in a store, one listing then answers for all
    for name in names:
        if name.startswith("/") or ".." in name or not (folder / name).is_file():
            raise Damaged(f"{name} is missing")
        if (found := (folder / name).stat().st_size) != (size := manifest.files[name][0]):
            raise Damaged(f"{name} has {found:,} bytes, not {size:,}")


def verify(
    folder: Place, manifest: Manifest, names: Collection[str], heartbeat: Callable[[], None] = lambda: None
) -> None:
    check_sizes(folder, manifest, names)
    # Small enough to stay in the processor's cache between the read and the hash.
    block = memoryview(bytearray(2**18))
    for name in names:
        digest = xxhash.xxh3_64()
        with reading(folder / name, buffering=0) as file:
            while size := file.readinto(block):
                digest.update(block[:size])
                heartbeat()
        if digest.hexdigest() != manifest.files[name][1]:
            raise Damaged(f"{name} fails its checksum")


def verify_for_reading(
    folder: Place, manifest: Manifest, names: Collection[str], heartbeat: Callable[[], None] = lambda: None
) -> None:
    """Leaves to `tensors.Reader` what that verifies as it reads."""
    later = {name for name in names if name.endswith(".distcp") and BOX_CHECKSUMS in manifest.files}
    check_sizes(folder, manifest, later)
    verify(folder, manifest, [name for name in names if name not in later], heartbeat)


def share_of(manifest: Manifest, rank: int, ranks: int) -> list[str]:
    """The files that one rank verifies, dealt out from the largest down."""
    return sorted(manifest.files, key=lambda name: (-manifest.files[name][0], name))[rank::ranks]
