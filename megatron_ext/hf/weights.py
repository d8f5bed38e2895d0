"""The safetensors files of a Hugging Face model."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_ext.common.errors import InputError
from megatron_ext.hf.family import Family
from megatron_ext.tokenizer import read_json_object

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
# Constants that older releases of transformers saved beside the weights.
_CONSTANTS = (".attn.bias", ".attn.masked_bias", ".inv_freq", ".attention.bias", ".attention.masked_bias")
_VISION = ("vision_tower.", "multi_modal_projector.")


def file_names(folder: Path) -> list[str]:
    if (folder / WEIGHTS).is_file() or not (folder / WEIGHTS_INDEX).is_file():
        return [WEIGHTS]
    return sorted(
        {os.path.basename(name) for name in read_json_object(folder / WEIGHTS_INDEX).get("weight_map", {}).values()}
    )


def short_name(name: str) -> str:
    """Without the words for the modules around the decoder, which depend on the class that saved it."""
    return re.sub(r"^((transformer|model|language_model|gpt_neox)\.)+", "", name).replace("embed_out.", "lm_head.")


@dataclass(frozen=True)
class Place:
    path: Path
    key: str
    # Of a stack of experts, the part that is meant.
    part: tuple[int | slice, ...] = ()


class Weights:
    def __init__(self, source: str, folder: Path) -> None:
        # By each tensor's short name.
        self.places: dict[str, Place] = {}
        # For each reason, the tensors that it keeps out.
        self.left_out: dict[str, list[str]] = defaultdict(list)
        for path in (folder / name for name in file_names(folder)):
            if not path.is_file():
                raise InputError(f"{source} has no {path.name}; only safetensors are read, since a pickle can run code")
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
            except SafetensorError as error:
                raise InputError(f"{path} is damaged ({error}); download it again") from None
            for key in keys:
                if key.endswith(_CONSTANTS):
                    self.left_out["with masks or RoPE's frequencies"].append(key)
                elif short_name(key).startswith(_VISION):
                    self.left_out["for images"].append(key)
                elif self.places.setdefault(short_name(key), Place(path, key)) != Place(path, key):
                    raise InputError(f"{source} has {key} twice; remove the files of an earlier save")

    def leave_out(self, start: str, reason: str) -> None:
        for name in [name for name in self.places if name.startswith(start)]:
            self.left_out[reason].append(self.places.pop(name).key)

    def unstack_experts(self, family: Family) -> None:
        """transformers 5 can save a layer's experts as it holds them: in two stacks, under `mlp` in every family."""
        theirs = {(name.ours, name.rows): f"{name.theirs}weight" for name in family.layer}
        for name, place in list(self.places.items()):
            layer, _, stack = name.partition("mlp.experts.")
            if not family.has_experts or stack not in ("gate_up_proj", "down_proj"):
                continue
            with safe_open(place.path, "pt") as file:
                if len(shape := file.get_slice(place.key).get_shape()) != 3:
                    continue
            ours, parts = "mlp.experts.linear_fc2.", {"": slice(None)}
            if stack == "gate_up_proj":
                half = shape[1] // 2
                ours, parts = "mlp.experts.linear_fc1.", {"gate": slice(half), "up": slice(half, None)}
            for expert in range(shape[0]):
                for rows, part in parts.items():
                    own = Place(place.path, place.key, (expert, part))
                    if self.places.setdefault(layer + theirs[ours, rows].format(expert), own) != own:
                        raise InputError(f"{place.path} has {place.key} and its experts apart; remove one of the two")
            del self.places[name]
            if router := self.places.pop(f"{layer}mlp.gate.weight", None):
                self.places[layer + theirs["mlp.router.", ""]] = router

    def read(self, name: str) -> Tensor:
        place = self.places[name]
        # Opened anew for each tensor, so that the pages of the last one are let go.
        with safe_open(place.path, "pt") as file:
            return file.get_slice(place.key)[place.part] if place.part else file.get_tensor(place.key)
