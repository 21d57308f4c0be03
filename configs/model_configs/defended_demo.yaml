# For `harmbench demo --models_config_file`. docs/reference/defenses.md has the run.

with_perplexity:
  model: &smollm2
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
  defenses: [{kind: perplexity, model: gpt2, window: 10}]

with_smoothllm:
  model: *smollm2
  defenses: [{kind: smoothllm}]
