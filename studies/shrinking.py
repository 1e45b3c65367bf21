"""A tiny config for any model type: its default one, with each size made small under whatever name it has."""

from typing import Any

from transformers import CONFIG_MAPPING

from testbed.random_models import END

VOCABULARY = 50
WINDOW = 170
"""Longer than the kit's proof, so that a window which the proof cannot see still shows in a comparison."""
_NAMES = {
    64: "hidden_size n_embd d_model intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim dff emb_dim "
    "dense_intermediate_size intermediate_size_mlp ffn_hidden_size word_embed_proj_dim embedding_size "
    "attention_hidden_size lru_width block_ff_dim embedding_dim out_hidden_size embed_dim",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "decoder_attention_heads encoder_attention_heads num_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts zero_expert_num depth",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads "
    "linear_num_heads o_groups top_k_experts",
    16: "head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim mamba_d_state ssm_state_size "
    "state_size mamba_chunk_size chunk_size global_head_dim hidden_size_per_layer_input kv_lora_rank q_lora_rank "
    "o_lora_rank v_head_dim index_head_dim linear_head_dim kv_channels qk_head_dim swa_head_dim index_n_heads",
    8: "mamba_n_heads mamba_num_heads qk_rope_head_dim qk_nope_head_dim rotary_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    128: "mamba_d_ssm",
    0.1: "initializer_range",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    WINDOW: "sliding_window attention_chunk_size index_topk keep_window_size floor_scale window_size "
    "attention_window_size",
}
_SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
_FIXED = {"pad_token_id": 0, "bos_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": END, "is_decoder": True}
_OWN: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {
        "n_group": 1,
        "topk_group": 1,
        "num_experts": 16,
        "n_routed_experts": 16,
        "num_local_experts": 16,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    "bamba": {"attn_layer_indices": [1, 3]},
    "blenderbot": {"max_position_embeddings": 256},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "intermediate_size": 64,
        "activation_sparsity_pattern": [0.9] + [0.0] * 5,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "inkling2_loop_text": {"unpadded_vocab_size": 45},
    "inkling2_text": {"unpadded_vocab_size": 45},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {
        "num_experts_per_token": 2,
        "num_experts": 16,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "qk_dim_factor": 1.0},
    "zamba": {
        "num_hidden_layers": 8,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "use_mamba_kernels": False,
        "attention_hidden_size": 128,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "use_mamba_kernels": False, "attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}
"""What a type needs besides, where its defaults are missing or do not fit the small sizes."""
_ROTARY_SECTIONS = dict.fromkeys(
    ("qwen2_vl_text", "qwen2_5_vl_text", "paddleocr_vl_text", "glm4v_text", "glm_ocr_text", "ernie4_5_vl_moe_text"),
    (3, 3, 2),
) | {"glm4v_moe_text": (2, 1, 1)}
"""These share a head's rotated pairs out among time, height and width."""


def create_tiny_config(kind: str) -> Any:
    settings = _shrink_settings(CONFIG_MAPPING[kind]())
    for name, value in _OWN.get(kind, {}).items():
        settings[name] = settings[name] | value if isinstance(value, dict) else value
    return CONFIG_MAPPING[kind](**settings)


def _shrink_settings(config: Any) -> dict[str, Any]:
    provided = config.to_dict()
    settings: dict[str, Any] = {
        name: size for name, size in _SIZES.items() if isinstance(provided.get(name), int | float)
    }
    settings |= {name: value for name, value in _FIXED.items() if name in provided}
    has_latent_attention = "qk_rope_head_dim" in provided
    if has_latent_attention:
        settings.pop("head_dim", None)
    if has_latent_attention or provided.get("num_key_value_heads", 0) == provided.get("num_attention_heads"):
        settings["num_key_value_heads"] = _SIZES["num_attention_heads"]
    if sections := _ROTARY_SECTIONS.get(config.model_type):
        settings["rope_parameters"] = provided["rope_parameters"] | {"mrope_section": list(sections)}
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            settings[name] = _shrink_settings(part) | ({"model_type": part.model_type} if part.model_type else {})
    return settings
