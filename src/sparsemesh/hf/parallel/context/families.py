"""The families that are shown to give one device's loss and gradients under context parallelism."""

_NAMES = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 bailing_hybrid bamba beam bert bert-generation biogpt bitnet
    codegen cohere cohere2 cohere2_moe cohere_compass_text ctrl cwm dbrx deepseek_v2 deepseek_v3 diffllama dory
    dots1 electra emu3 ergo ernie ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flex_olmo flint gemma gemma2
    gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt-sw3 gpt2
    gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoehybrid
    granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2
    jamba jetmoe kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe llama longcat_flash mellum mimo_v2_flash
    minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral mllama
    modernbert-decoder moshi nanochat nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt param2moe persimmon phi phi3
    phimoe qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next roc_bert
    sarvam_mla sarvam_moe seed_oss smollm3 solar_open starcoder2 vaultgemma youtu
"""
FAMILIES = frozenset(_NAMES.split())
"""Model types of AutoModelForCausalLM. tests/hf/parallel/test_context_sweep.py holds each to stock transformers.

Before you add one, read its modeling file for what a tiny model would hide: a length past which it acts differently,
or a switch that is off by default. Refuse what is wrong in `models`, and sweep what is right.
"""
_VISION_NAMES = """
    aria deepseek_ocr2 ernie4_5_vl_moe glm4v glm4v_moe kimi_k25 minimax_m3_vl mistral3 mistral4 muse_spark
    nemotron_h_omni qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe step3p7
"""
VISION_FAMILIES = frozenset(_VISION_NAMES.split())
"""Model types of AutoModelForImageTextToText, likewise. Their decoder of text is what is sharded."""
_SPARSE_NAMES = """
    axk2 deepseek_v32 deepseek_v4 dots3_note dots3_note_text glm5_next glm_moe_dsa hy_v4 hy_v4_vl kolibri1_1
    minimax_m3_vl minimax_m3_vl_text mistral_large4 qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text
"""
SPARSE_FAMILIES = frozenset(_SPARSE_NAMES.split())
"""Model types of either kind that are right once they are patched, as tests/hf/sparse/test_patch_context.py shows."""
SINCE = dict.fromkeys(("jamba", "lfm2_moe", "moshi", "nemotron_h"), "5.27")
"""The first release in which a family was shown to be right, where that is not the oldest that we support."""
