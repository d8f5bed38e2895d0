"""The safetensors files of a Hugging Face model."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_ext.common.errors import InputError
from megatron_ext.hf.family import Family
from megatron_ext.hf.quantization import from_fp8, from_mxfp4
from megatron_ext.tokenizer import read_json_object

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
# Constants that older releases of transformers saved beside the weights.
_CONSTANTS = (".attn.bias", ".attn.masked_bias", ".inv_freq", ".attention.bias", ".attention.masked_bias")
_VISION = ("vision_tower.", "multi_modal_projector.", "visual.")
# After a quantized weight's name.
_SCALES = ("_scale_inv", "_scale")
_OTHER_SCALES = (".input_scale", ".k_scale", ".v_scale")


def file_names(folder: Path) -> list[str]:
    if (folder / WEIGHTS).is_file() or not (folder / WEIGHTS_INDEX).is_file():
        return [WEIGHTS]
    return sorted(
        {os.path.basename(name) for name in read_json_object(folder / WEIGHTS_INDEX).get("weight_map", {}).values()}
    )


def short_name(name: str) -> str:
    """Without the words for the modules around the decoder, which depend on the class that saved it."""
    return re.sub(r"^((transformer|model|language_model|gpt_neox|backbone)\.)+", "", name).replace(
        "embed_out.", "lm_head."
    )


def _usual_name(key: str, family: Family) -> str:
    return ".".join(family.synonyms.get(word, word) for word in short_name(key).split("."))


@dataclass(frozen=True)
class Place:
    path: Path
    key: str
    # Of a stack of experts, the part that is meant.
    part: tuple[int | slice, ...] = ()
    # Of a quantized weight.
    scales: "Place | None" = None

    def read(self) -> Tensor:
        # Opened anew for each tensor, so that the pages of the last one are let go.
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.key)[self.part] if self.part else file.get_tensor(self.key)


class Weights:
    def __init__(self, source: str, folder: Path, family: Family, block: Sequence[int] | None = None) -> None:
        """`block` is the rows and columns of a weight in FP8 that share a scale."""
        self._block = block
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
                elif key.endswith(_OTHER_SCALES):
                    self.left_out["with the scales of activations in FP8"].append(key)
                elif self.places.setdefault(_usual_name(key, family), Place(path, key)) != Place(path, key):
                    raise InputError(f"{source} has {key} twice; remove the files of an earlier save")
        self._pair_with_scales()
        if family.names_each_expert:
            self._unstack_experts(family)

    def _pair_with_scales(self) -> None:
        for name in list(self.places):
            plain = name.removesuffix("_blocks")
            endings = ("_scales",) if plain != name else _SCALES if name.endswith(".weight") else ()
            if found := next((plain + ending for ending in endings if plain + ending in self.places), None):
                self.places[plain] = replace(self.places.pop(name), scales=self.places.pop(found))

    @property
    def is_quantized(self) -> bool:
        return any(place.scales for place in self.places.values())

    def take_vision_tower(self) -> dict[str, Tensor]:
        """Under the names that they came with."""
        names = [name for name in self.places if name.startswith(_VISION)]
        tensors = {self.places[name].key: self.read(name).contiguous() for name in names}
        self.places = {name: place for name, place in self.places.items() if not name.startswith(_VISION)}
        return tensors

    def _unstack_experts(self, family: Family) -> None:
        """transformers 5 can save a layer's experts as it holds them: in two stacks, under `mlp` in every family."""
        theirs = {(name.ours, name.rows): f"{name.theirs}weight" for name in family.layer}
        for name, place in list(self.places.items()):
            layer, _, stack = name.partition("mlp.experts.")
            if stack not in ("gate_up_proj", "down_proj"):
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
        tensor = place.read()
        if not place.scales:
            if tensor.itemsize == 1:
                raise InputError(
                    f"{place.path} has {place.key} in {tensor.dtype} without its scales; download it again"
                )
            return tensor
        if place.key.endswith("_blocks"):
            return from_mxfp4(place.key, tensor, place.scales.read())
        if not tensor.is_floating_point() or tensor.itemsize > 1:  # the scales may or may not have been applied
            raise InputError(
                f"{place.path} has scales for {place.key}, which is in {tensor.dtype} and not in FP8; "
                "import the original model"
            )
        return from_fp8(place.key, tensor, place.scales.read(), self._block)
