"""Sixteen model families, with the sizes that make each of them tiny."""

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
_LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 2}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
FAMILIES = {
    "cohere2": {},
    "gemma2": {},
    "gemma3_text": {"sliding_window": 8},
    "gemma4_text": {
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 16,
        "global_head_dim": 16,
        "final_logit_softcapping": 30.0,
    },
    "granite": {"logits_scaling": 8.0},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"] * 2,
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "shared_intermediate_size": 32,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "llama": {},
    "mistral": {"sliding_window": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 1, "chunk_size": 16}
    | {"moe_shared_expert_intermediate_size": 32}
    | _EXPERTS,
    "olmo3": {"sliding_window": 8},
    "phi3": {},
    "qwen3": {},
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "smollm3": {},
}
