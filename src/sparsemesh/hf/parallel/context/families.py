"""The families that are shown to give one device's loss and gradients under context parallelism."""

_NAMES = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 beam bert bert-generation biogpt bitnet codegen cohere
    cohere2 cohere2_moe cohere_compass_text ctrl cwm dbrx deepseek_v2 deepseek_v3 diffllama dory dots1 electra emu3
    ergo ernie ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flex_olmo gemma gemma2 gemma3_text gemma3n_text
    gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt-sw3 gpt2 gpt_bigcode gpt_neox gptj granite
    granitemoe granitemoehybrid granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax
    internlm3 iquestcoder jais2 jetmoe kolibri1 laguna lfm2 llama longcat_flash mellum minicpm3 minicpm5_moe
    minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral mllama modernbert-decoder moshi nanochat olmo
    olmo2 olmo3 olmoe opt param2moe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe roc_bert sarvam_mla
    sarvam_moe seed_oss smollm3 solar_open starcoder2 vaultgemma youtu
"""
FAMILIES = frozenset(_NAMES.split())
"""Model types of AutoModelForCausalLM. tests/hf/parallel/test_context_sweep.py holds each to stock transformers.

Before you add one, read its modeling file for what a tiny model would hide: a length past which it acts differently,
or a switch that is off by default. Refuse what is wrong in `context_models`, and sweep what is right.
"""
SINCE = {"moshi": "5.27"}
"""The first release in which a family was shown to be right, where that is not the oldest that we support."""
