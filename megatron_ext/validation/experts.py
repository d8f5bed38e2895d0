"""Flags of experts and of latent attention that make no model, or do not suit the layout."""

from collections.abc import Iterator

from megatron_ext.config.fixes import fixes, multiples, nearest
from megatron_ext.config.schema import Config, Model

EP = "--expert-model-parallel-size"


def router_problems(model: Model) -> Iterator[str]:
    experts, topk, softmax = model.num_experts, model.moe_router_topk, model.moe_router_score_function == "softmax"
    if not experts:
        return
    if topk > experts:
        yield f"--moe-router-topk {topk} exceeds --num-experts {experts}; lower it"
    if topk == 1 and softmax and not model.moe_router_pre_softmax:
        yield "with --moe-router-topk 1 the softmax is always 1, and teaches nothing; give --moe-router-pre-softmax"
    if model.moe_router_enable_expert_bias and softmax:
        yield "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid"
    if not (chosen := model.moe_router_group_topk):
        return
    if (groups := model.moe_router_num_groups) < chosen:
        yield f"--moe-router-group-topk {chosen} needs --moe-router-num-groups {chosen} or more"
    elif experts % groups:
        ways = fixes(moe_router_num_groups=nearest(groups, lambda n: experts % n == 0, 256) or str(experts))
        yield f"--num-experts {experts} is not divisible by --moe-router-num-groups {groups}; use {ways}"
    elif (size := experts // groups) * chosen < topk:
        yield f"--moe-router-group-topk {chosen} leaves {size * chosen} experts for --moe-router-topk {topk}; raise it"
    elif model.moe_router_group_score_topk > size:
        yield f"--moe-router-group-score-topk exceeds a group's {size} experts; lower it"


def latent_problems(model: Model) -> Iterator[str]:
    rules = {
        "--multi-latent-attention needs --position-embedding-type rope": not model.rope,
        "--multi-latent-attention has no groups; remove --group-query-attention": (
            model.num_query_groups != model.num_attention_heads
        ),
        "--multi-latent-attention norms its latents; replace --qk-layernorm-across-heads with --qk-layernorm": (
            model.qk_layernorm_across_heads
        ),
        f"--qk-pos-emb-head-dim {model.qk_pos_emb_head_dim} is odd, and RoPE turns pairs; use an even number": (
            model.qk_pos_emb_head_dim % 2
        ),
    }
    yield from (message for message, broken in rules.items() if broken and model.multi_latent_attention)


def balance_problems(config: Config) -> Iterator[str]:
    kinds, weights = config.loss.moe_router_load_balancing_type, config.loss.moe_aux_loss_coeff
    if config.model.num_experts and len(kinds) != len(weights):
        yield f"give one --moe-aux-loss-coeff for each --moe-router-load-balancing-type: {' '.join(kinds)}"


def expert_layout_problems(config: Config) -> Iterator[str]:
    experts, parallel = config.model.num_experts, config.parallel
    if not experts:
        if parallel.ep > 1:
            yield f"{EP} {parallel.ep} needs --num-experts"
        return
    if experts % parallel.ep:
        sizes = nearest(parallel.ep, lambda n: experts % n == 0, 256) or "1"
        ways = fixes(expert_model_parallel_size=sizes, num_experts=multiples(experts, parallel.ep))
        yield f"--num-experts {experts} is not divisible by {EP} {parallel.ep}; use {ways}"
    if parallel.tp > 1 and not parallel.sequence_parallel:
        yield "under tensor parallelism each rank routes its own tokens to the experts; give --sequence-parallel"
