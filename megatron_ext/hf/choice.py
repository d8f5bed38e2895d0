"""Whether a run's model can be exported, as what, and for which servers. No torch import."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_ext.checkpoint.manifest import HF_ASSETS_FOLDER, Damaged
from megatron_ext.checkpoint.plugin_records import records_of
from megatron_ext.checkpoint.start import Start
from megatron_ext.common.errors import InputError
from megatron_ext.common.text import plural
from megatron_ext.config.schema import Config, Model
from megatron_ext.hf import assets
from megatron_ext.hf.config import choose, text_config
from megatron_ext.hf.family import Family, Multimodal
from megatron_ext.hf.mup import without_mup
from megatron_ext.hf.servers import SERVERS, Limit, limits
from megatron_ext.hf.tokenizer import sentencepiece_model, unfit_families
from megatron_ext.tokenizer import Tokenizer


@dataclass(frozen=True)
class Form:
    family: Family
    # The same function as the run's model, with the flags that the family's config gives.
    model: Model
    limits: list[Limit]
    # Where a vision tower came in with the model, and goes out again.
    multimodal: Multimodal | None = None
    # What the family has no place for.
    left_out: tuple[str, ...] = ()

    @property
    def class_name(self) -> str:
        return (self.multimodal or self.family).class_name

    def what_it_leaves_out(self) -> str:
        return f"it has no place for {' or '.join(self.left_out)}, which the checkpoint keeps" if self.left_out else ""

    def _reasons(self, servers: Collection[str]) -> str:
        return "; ".join(f"{limit.server} {limit.reason}" for limit in self.limits if limit.server in servers)

    @property
    def _right_in(self) -> list[str]:
        return [server for server in SERVERS if not self._reasons([server])]

    def where_it_runs(self) -> str:
        """Empty if that is everywhere."""
        right_in = " and ".join(["transformers", *self._right_in])
        return f"it is right only in {right_in}: {self._reasons(SERVERS)}" if self.limits else ""

    def describe(self) -> str:
        command = "export-hf" if self._right_in else "export-hf --for transformers"
        remarks = filter(None, (self.what_it_leaves_out(), self.where_it_runs()))
        return "; ".join([f"`{command}` gives a {self.class_name}", *remarks])

    def require_right_in(self, wanted: Collection[str]) -> None:
        """In each server that is named, or else in at least one."""
        unnamed = () if self._right_in else SERVERS
        if reasons := self._reasons([server for server in SERVERS if server.lower() in wanted] if wanted else unnamed):
            others = " ".join(["transformers", *self._right_in]).lower()
            raise InputError(
                f"as a {self.class_name}, this would be another model where it is served: {reasons}. "
                f"To export it for where it is right, give --for {others}"
            )


def export_form(model: Model, tokenizer: Tokenizer, imported: Path | None, needed_plugins: Collection[str]) -> Form:
    """`imported` has the files that came in with the model, which then stays in its family."""
    if needed_plugins:
        names = ", ".join(map(repr, needed_plugins))
        raise InputError(f"the model is made by the plugin {names}, which transformers does not have")
    came_as = text_config(assets.settings(imported, assets.CONFIG)).get("model_type", "")
    family, form = choose(model, unfit_families(tokenizer), came_as)
    has_tower = bool(imported and (imported / assets.VISION_TOWER).is_file())
    multimodal = family.multimodal if has_tower and family.model_type == came_as else None
    left_out = ["the vision tower"] * (has_tower and not multimodal)
    if dropped := model.mtp_num_layers - form.mtp_num_layers:
        left_out.append(f"{plural(dropped, 'layer')} for multi-token prediction")
    if model.use_mup:  # the servers meet what is left of it
        untied = form.untie_embeddings_and_output_weights
        model = replace(
            without_mup(model), softmax_scale=form.softmax_scale, untie_embeddings_and_output_weights=untied
        )
    found = limits(family, model, tokenizer, sentencepiece_model(tokenizer, imported))
    return Form(family, form, found, multimodal, tuple(left_out))


def export_line(config: Config, tokenizer: Tokenizer, start: Start) -> str:
    needed = [name for name, plugin in records_of(config).items() if plugin["needed"]]
    try:
        imported = start.manifest.local_folder(start.path, HF_ASSETS_FOLDER) if start.manifest and start.path else None
        return export_form(config.model, assets.text_tokenizer(tokenizer, imported), imported, needed).describe()
    except (InputError, Damaged) as error:
        return f"`export-hf` will refuse it: {error}"
