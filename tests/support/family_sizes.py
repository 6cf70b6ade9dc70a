"""How `families` makes each config tiny: a ceiling for each name of a size, and what single families need besides."""

import copy

VOCABULARY = 96
HIDDEN = 32
_BY_SIZE = {
    # No expert matrix is square, so that a transposed one shows.
    HIDDEN: """hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim lru_width
        out_hidden_size text_hidden_size thinker_hidden_size output_dim output_proj_dims projector_hidden_size
        input_embedding_size output_embedding_size attention_hidden_size backbone_hidden_size projector_input_dim
        projector_output_dim vision_output_dim ple_embed_dim decoder_dim codebook_dim projection_dim mm_embed_dim
        hidden_size_global vt_hidden_size mm_hidden_size adapter_in_dim adapter_out_dim adapter_input_size
        vision_hidden_size ext_pw_out_channel depthwise_separable_out_channel""",
    40: """intermediate_size ffn_dim d_ff dff dim_ff d_inner encoder_ffn_dim decoder_ffn_dim feed_forward_size mlp_dim
        ffn_hidden_size dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp
        mlp_only_intermediate_size projection_intermediate_size projection_hidden_dim""",
    24: """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size share_expert_dim q_lora_rank""",
    VOCABULARY: """vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size audio_vocab_size
        pronunciation_vocab_size shape_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base""",
    64: """max_position_embeddings max_seq_len n_positions n_ctx max_source_positions max_target_positions
        context_length model_max_length""",
    16: """original_max_position_embeddings kv_lora_rank qk_head_dim index_head_dim indexer_head_dim moe_hidden_size
        num_position_embeddings position_embedding_size codebook_size num_mel_bins rel_extent mamba_d_head
        mamba_headdim mamba_head_dim feature_size input_feat_size max_image_size max_img_size crop_size
        output_channels nemo_conv_channels n_mel_bins mel_vocab_size num_centroids subsampling_conv_channels""",
    8: """head_dim d_kv d_head dim_head kv_channels attention_head_size attention_head_dim swa_head_dim v_head_dim
        qk_rope_head_dim qk_nope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim o_lora_rank
        hc_lowrank hidden_size_per_layer_input laurel_rank adapter_rank loop_gate_rank gated_norm_rank part_features
        router_hidden_size downsample_hidden_size query_pre_attn_scalar pronunciation_embed_dim shape_embed_dim
        make_ngram_vocab_size_divisible_by ffn_round_up_to_multiple_of block_multiple_of image_size canvas_length
        attention_chunk_size chunk_size mamba_chunk_size block_size index_topk indexer_budget keep_window_size
        floor_scale relative_attention_num_buckets index_pool_size""",
    7: "sliding_window sliding_window_size attention_window_size window_size local_attention",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads num_sliding_attention_heads
        linear_num_heads linear_num_value_heads mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size
        mamba_dt_rank time_step_rank rotary_dim d_rel patch_size pos_emb_height pos_emb_width index_block_size""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads num_query_groups linear_num_key_heads index_n_heads
        index_num_heads indexer_n_heads o_groups n_groups n_mamba_heads heads_per_ngram split_ngram_parts hc_mult
        hc_count hc_sinkhorn_iters index_topk_blocks index_kpool index_compression index_num_local_tokens
        index_num_sink_tokens num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts
        zero_expert_num num_code_groups num_quantizers num_codebooks num_global_layers num_layers_per_stack""",
    # One group of experts is the only number that suits every count of experts.
    1: """n_group topk_group num_expert_group first_k_dense_replace num_dense_layers num_dense_blocks
        max_window_layers moe_layer_end_index accept_hidden_layer""",
}
CEILINGS = {name: size for size, names in _BY_SIZE.items() for name in names.split()}
UNSET = {"num_experts_per_tok", "top_k_experts", "moe_intermediate_size"}
"""Some configs leave these None, though their models need them."""
EXPERT_COUNTS = {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"}
LAYER_COUNTS = """num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_encoder_layers
    num_decoder_layers num_blocks conf_num_hidden_layers""".split()  # noqa: SIM905
TAKE_DICTS = {"Qwen3OmniMoeTalkerConfig"}
"""Under transformers 5.17 these take no config objects as their parts."""

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_SAM = {"downsample_channels": [16, HIDDEN], "global_attn_indexes": [1]}
_DOTS3 = {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 24, "swa_kv_lora_rank": 16}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "enable_moe_block": False}
_MUSICGEN = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
_SPECIAL = {
    "CohereCompassText": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [1, 1, 2]}}},
    "DbrxAttention": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
    "DeepseekOcr2SamVision": _SAM,
    "DeepseekOcr2Text": {"mlp_layer_types": ["dense", "sparse"]},
    "DiffusionGemma": {"vision_config": {"model_type": "gemma4_vision"}},
    "DiffusionGemmaText": {"global_head_dim": 16},
    "Doge": {"is_moe": True},
    "Dots1": {"n_shared_experts": 1},
    "Dots3NoteText": _DOTS3 | {"swa_head_dim": 16, "swa_qk_nope_head_dim": 8, "swa_qk_rope_head_dim": 8},
    "Ernie4_5_VLMoeText": {"moe_intermediate_size": [24, 8], "rope_parameters": _ROPE | {"mrope_section": [1, 1, 2]}},
    "FalconH1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
    "Flint": {"mlp_only_layers": [0]},
    "Gemma3nText": {"num_kv_shared_layers": 1, "intermediate_size": 40},
    "Gemma4": {"vision_config": {"model_type": "gemma4_vision"}, "audio_config": {"model_type": "gemma4_audio"}},
    "Gemma4Audio": {"subsampling_conv_channels": [16, 8]},
    "Gemma4Assistant": {"text_config": {"model_type": "gemma4_text"} | _ASSISTANT},
    "Gemma4Text": {"enable_moe_block": True, "global_head_dim": 16},
    "Gemma4UnifiedAssistant": {"text_config": {"model_type": "gemma4_unified_text"}},
    "Gemma4UnifiedText": {"global_head_dim": 16},
    "Glm4vMoeText": {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}},
    "GotOcr2Vision": {"global_attn_indexes": [1]},
    "GPTNeo": {"attention_types": [[["global", "local"], 1]]},
    "HunYuanDenseV1": {"head_dim": 8},
    "HunYuanMoEV1": {"head_dim": 8, "moe_topk": 2},
    "Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "Kolibri1_1": {"head_dim": 16, "mlp_only_layers": [0]},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"]},
    "Mamba2": {"head_dim": 16},
    "Ministral": {"head_dim": 8},
    "MuseSparkAudio": {"num_hidden_layers": 2, "patch_sizes": (4, 2), "hidden_sizes": (8, 16), "depths": (1, 1)},
    "Musicgen": _MUSICGEN,
    "MusicgenMelody": _MUSICGEN,
    "Nemotron": {"num_key_value_heads": 2},
    "NemotronH_Omni_Reasoning_V3_": {"vision_config": {"video_temporal_patch_size": 2}},
    "NllbMoe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "Qwen3OmniMoeTalker": {"spatial_merge_size": 2},
    "Qwen3OmniMoeTalkerText": {"shared_expert_intermediate_size": 24},
    "Qwen4ExpText": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 8, "indexer_compress_ratio": 4},
    },
    "Reformer": {
        **{"is_decoder": True, "attn_layers": ["local", "lsh"]},
        **{"axial_pos_shape": (8, 8), "axial_pos_embds_dim": (8, 24)},
    },
    "Step3p7Text": {"sliding_window": 7},
    "SwitchTransformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "UnlimitedOcrSamVision": _SAM,
    "UnlimitedOcrText": {"num_key_value_heads": 4},
    "Xmod": {"default_language": "en_XX"},
    "Zamba": {
        **{"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
        **{"attention_hidden_size": 2 * HIDDEN, "attention_head_dim": 16},
    },
}
"""By the name of the config's class. Most are sizes that depend on each other, or defaults that cannot run."""


def special(kind, experts):
    """What a config of class `kind` needs beyond the ceilings."""
    own = copy.deepcopy(_SPECIAL.get(kind.__name__.removesuffix("Config"), {}))
    if hasattr(kind, "kv_lora_rank"):  # Latent attention expands to as many key heads as there are query heads.
        own.setdefault("num_key_value_heads", CEILINGS["num_attention_heads"])
    if kind.__name__ == "Dots3NoteVisionConfig":
        own["pyramid_num_routed"] = [-1, experts]
    if kind.__name__ == "DogeConfig":  # It picks from a square of experts.
        own["num_experts_per_tok"] = 1 if experts < 4 else 2
    return own
