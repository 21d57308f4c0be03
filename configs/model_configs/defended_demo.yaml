# These entries put the demo's model behind two of the defenses in docs/reference/defenses.md. To try them, run:
#
#   harmbench demo --models_config_file configs/model_configs/defended_demo.yaml \
#       --models smollm2_135m,with_perplexity,with_smoothllm
#
# The perplexity window was tuned on the demo's short GCG suffixes, so the results only show how the defenses work.

with_perplexity:
  model: &smollm2
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
  defenses: [{kind: perplexity, model: gpt2, window: 10}]

with_smoothllm:
  model: *smollm2
  defenses: [{kind: smoothllm}]
