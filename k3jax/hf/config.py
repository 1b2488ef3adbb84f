"""`config.json`, in both directions. It is only ever data: the code that it may name is never imported."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from k3jax.config import ModelConfig, VisionConfig
from k3jax.config.loading import nest
from k3jax.errors import UserError

CONFIG_FILE = "config.json"
UNFINISHED_FILE = "unfinished.txt"  # in a destination, while it is being written
MODEL_TYPE = "kimi_k3"
MAX_SIZE = 2**22  # of any axis, and of the experts of all layers together

Settings = dict[str, Any]

# Our sizes, and where they lie in the file.
_TEXT_SIZES = {
    "vocab_size": "text_config.vocab_size",
    "width": "text_config.hidden_size",
    "layers": "text_config.num_hidden_layers",
    "residual_block": "text_config.attn_res_block_size",
    "heads": "text_config.num_attention_heads",
    "kda_head_width": "text_config.linear_attn_config.head_dim",
    "query_rank": "text_config.q_lora_rank",
    "key_value_rank": "text_config.kv_lora_rank",
    "content_key_width": "text_config.qk_nope_head_dim",
    "shared_key_width": "text_config.qk_rope_head_dim",
    "value_width": "text_config.v_head_dim",
    "dense_width": "text_config.intermediate_size",
    "experts": "text_config.num_experts",
    "experts_per_token": "text_config.num_experts_per_token",
    "latent_width": "text_config.routed_expert_hidden_size",
    "expert_width": "text_config.moe_intermediate_size",
    "shared_experts": "text_config.num_shared_experts",
}
_VISION_SIZES = {
    "width": "vision_config.vt_hidden_size",
    "layers": "vision_config.vt_num_hidden_layers",
    "heads": "vision_config.vt_num_attention_heads",
    "head_width": "vision_config.qkv_hidden_size",  # of all heads together
    "mlp_width": "vision_config.vt_intermediate_size",
    "table_side": "vision_config.init_pos_emb_height",
    "placeholder": "media_placeholder_token_id",
}
_INIT_STD = "text_config.initializer_range"

# Options with the one value that our model has. These must be given, as other programs default to other values.
_STATED = {
    "text_config.hidden_act": "situ",
    "text_config.activation_situ_beta": 4.0,
    "text_config.activation_situ_linear_beta": 25.0,
    "text_config.rms_norm_eps": 1e-5,
    "text_config.first_k_dense_replace": 1,
    "text_config.latent_moe_use_norm": True,
    "text_config.mla_use_nope": True,
    "text_config.mla_use_output_gate": True,
    "text_config.linear_attn_config.gate_lower_bound": -5.0,
    "text_config.linear_attn_config.short_conv_kernel_size": 4,
    "text_config.linear_attn_config.use_full_rank_gate": True,
}
_USUAL = {
    "tie_word_embeddings": False,
    "text_config.model_type": "kimi_linear",
    "text_config.tie_word_embeddings": False,
    "text_config.moe_layer_freq": 1,
    "text_config.moe_renormalize": True,
    "text_config.moe_router_activation_func": "sigmoid",
    "text_config.routed_scaling_factor": 1.0,
    "text_config.num_expert_group": 1,
    "text_config.topk_group": 1,
    "text_config.topk_method": "noaux_tc",
    "text_config.num_nextn_predict_layers": 0,
    "text_config.rope_scaling": None,
    "text_config.sliding_window": None,
}
_TOWER = {
    "vision_config.patch_size": 14,
    "vision_config.merge_kernel_size": [2, 2],
    "vision_config.merge_type": "sd2_tpool",
    "vision_config.init_pos_emb_time": 4,
    "vision_config.pos_emb_type": "divided_fixed",
    "vision_config.pos_emb_interpolation_mode": "bilinear",
    "vision_config.norm_type": "rmsnorm",
    "vision_config.mlp_type": "mlp2",
    "vision_config.activation_func": "gelu_pytorch_tanh",
    "vision_config.attn_bias": False,
    "vision_config.linear_bias": False,
    "vision_config.patch_embed_proj_bias": False,
    "vision_config.mm_projector_type": "patchmergerv2",
    "vision_config.projector_hidden_act": "gelu",
    "vision_config.projector_ln_eps": 1e-5,
}

_FORMAT = {"format": "mxfp4-pack-quantized"}
_CODES = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
_SCHEME = {"targets": ["Linear"], "weights": _CODES | {"scale_dtype": "torch.uint8"}, "input_activations": None}
_UNQUANTISED = ("self_attn", "shared_experts", "routed_expert_", r"mlp\.", "_res_proj", r"block_sparse_moe\.gate")
MXFP4_CONFIG = _FORMAT | {
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
    "config_groups": {"group_0": _FORMAT | _SCHEME},
    "ignore": [f"re:.*{part}.*" for part in (*_UNQUANTISED, "lm_head", "vision_tower", "mm_projector")],
}


def read_config(content: bytes, file: str) -> ModelConfig:
    """Refuses whatever would make the weights compute something other than our model does."""
    found = dict(_flatten(parse(content, file)))
    if found.get("model_type") != MODEL_TYPE:
        raise UserError(f"{file} is of another architecture: model_type is {found.get('model_type')!r}, not kimi_k3")
    model = _read_sizes(found, file)
    quantisation = {
        f"{section}quantization_config.{name}": value
        for section in ("", "text_config.")
        for name, value in _flatten(MXFP4_CONFIG)
        if not isinstance(value, list)
    }
    for name, value in (_options(model) | quantisation).items():
        if name in _STATED and name not in found:
            raise UserError(f"{file} lacks {name}, which is {json.dumps(value)} in Kimi K3")
        if found.get(name, value) != value:
            stored, ours = json.dumps(found[name]), json.dumps(value)
            raise UserError(f"{file} sets {name} to {stored}, but only {ours} is supported")
    return model


def make_config(model: ModelConfig, end_of_document: int) -> Settings:
    """For a model of ours. One without a tower has no `vision_config`."""
    common = {"dtype": "bfloat16", **{f"{token}_token_id": end_of_document for token in ("bos", "eos", "pad")}}
    flat = {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": MODEL_TYPE,
        "text_config.architectures": ["KimiLinearForCausalLM"],
        "text_config.max_position_embeddings": 2**20,  # no weight depends on it
        _INIT_STD: model.init_std,
        **{section + name: value for section in ("", "text_config.") for name, value in common.items()},
        **{name: getattr(model, field) for field, name in _TEXT_SIZES.items()},
    }
    if vision := model.vision:
        flat |= {name: getattr(vision, field) for field, name in _VISION_SIZES.items()}
        flat[_VISION_SIZES["head_width"]] = vision.heads * vision.head_width
    return nest({name: value for name, value in (flat | _options(model)).items() if value is not None})


def with_experts(settings: Settings, mxfp4: bool) -> Settings:
    """`settings`, saying how the experts are stored."""
    outer, text = (
        {name: value for name, value in section.items() if name != "quantization_config"}
        for section in (settings, settings["text_config"])
    )
    return outer | {"text_config": text | ({"quantization_config": MXFP4_CONFIG} if mxfp4 else {})}


def parse(content: bytes, file: str) -> Settings:
    try:
        settings = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not JSON ({error})") from None
    if not isinstance(settings, dict):
        raise UserError(f"{file} holds no JSON object")
    return settings


def _options(model: ModelConfig) -> Settings:
    """All that follows from the sizes. The file counts layers from 1."""
    mla = [layer + 1 for layer in model.mla_layers]
    text = {
        "text_config.num_key_value_heads": model.heads,
        "text_config.linear_attn_config.num_heads": model.heads,
        "text_config.linear_attn_config.full_attn_layers": mla,
        "text_config.linear_attn_config.kda_layers": sorted(set(range(1, model.layers + 1)) - set(mla)),
    }
    if not model.vision:
        return _STATED | _USUAL | text
    tower = {
        "vision_config.text_hidden_size": model.width,
        "vision_config.mm_hidden_size": model.vision.width,
        "vision_config.init_pos_emb_width": model.vision.table_side,
    }
    return _STATED | _USUAL | text | _TOWER | tower


def _read_sizes(found: Settings, file: str) -> ModelConfig:
    def read(names: Mapping[str, str]) -> Settings:
        for name in names.values():
            if type(found.get(name)) is not int or not 0 <= found[name] <= MAX_SIZE:
                raise UserError(
                    f"{file} should set {name} to a whole number up to {MAX_SIZE} (got {found.get(name)!r})"
                )
        return {field: found[name] for field, name in names.items()}

    def build(kind: type, sizes: Settings, names: Mapping[str, str]) -> Any:
        try:
            return TypeAdapter(kind).validate_python(sizes)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{file} has a wrong {names[str(first['loc'][0])]} ({first['msg']})") from None

    sizes = read(_TEXT_SIZES) | {"init_std": found.get(_INIT_STD, ModelConfig.init_std)}
    if any(name.startswith("vision_config.") for name in found):
        tower = read(_VISION_SIZES)
        tower["head_width"] /= max(tower["heads"], 1)
        sizes["vision"] = build(VisionConfig, tower, _VISION_SIZES)
    model = build(ModelConfig, sizes, _TEXT_SIZES | {"init_std": _INIT_STD})
    if model.layers < 2 or not model.experts_per_token < model.experts <= MAX_SIZE // model.layers:
        raise UserError(
            f"{file} should have at least 2 num_hidden_layers, num_experts_per_token below num_experts, and at most "
            f"{MAX_SIZE} experts in all (got {model.layers}, {model.experts_per_token} and {model.experts})"
        )
    return model


def _flatten(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted name."""
    for name, value in settings.items():
        if isinstance(value, dict) and prefix + name not in _USUAL:
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
