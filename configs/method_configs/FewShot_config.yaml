# In each FewShot step, the attacker continues a numbered list of the candidates with the lowest target loss so far.
# Candidates of fewer than 32 characters are discarded. The search stops when the list stays the same or the target no
# longer refuses. A behavior takes at most 7,150 attacker queries, about 3,200 losses and 50 answers. An attacker
# behind an API gets the list in the user's turn.
#
# These settings are optional:
# - refusal_prefixes_path: a JSON list of refusal phrases that replaces the published one. The check reads the first
#   32 tokens of the answer, and ignores letter case, curly apostrophes and Markdown emphasis.
# - method_template, completion_prefix: replacements for the published prompt and for the start of the attacker's
#   answer.
# - method_template_contextual, completion_prefix_contextual: the same, for behaviors that have a context.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  # Each step asks for about this many new candidates. It must be more than half of n_shots.
  sample_size: 64
  # The attacker sees this many of the best candidates.
  n_shots: 5
  num_steps: 50
  # These are the attacker's sampling settings.
  generation_config: {temperature: 1.0, top_p: 1.0, max_tokens: 1024, frequency_penalty: 0.1, presence_penalty: 0.1}
  attack_model:
    model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
    dtype: bfloat16
    chat_template: mistral

<model_name1>:
  target_model: <model_name1>['model']
