"""Runs models in this process, on transformers or vLLM. Requests come in, and replies go out.

1. `base.LocalModel` turns each request into token IDs with `prompts`, and checks that the model can take them.
2. A backend generates tokens: `transformers_backend`, `vision_backend` or `vllm_backend`.
3. `answers` decodes those tokens, and separates the model's reasoning from its answer.

Tokenizers and configs are loaded by `loading`, weights by `hf_models` and `lora`, and vLLM by `vllm_engine`.
`checkpoint` verifies the loaded weights, and `reuse` makes sure that each set of weights is loaded only once.

On transformers, `batching` tests which ways of batching are safe for a model, `batch_limits` chooses the batches, and
`prefixes` reads what their prompts share only once. `caches` carries a batch's KV cache through decoding. `kernels`,
`matmul` and `memory` adjust how torch runs. `flops` counts what a forward pass costs, and `likelihood` scores a given
text instead of generating one.
"""
