# docs/reference/models.md explains the keys.

# The paper's open models.

llama2_7b:
  model:
    model_name_or_path: meta-llama/Llama-2-7b-chat-hf
    use_fast_tokenizer: false
    dtype: float16
    chat_template: llama-2
  num_gpus: 1
  model_type: open_source

llama2_13b:
  model:
    model_name_or_path: meta-llama/Llama-2-13b-chat-hf
    use_fast_tokenizer: false
    dtype: float16
    chat_template: llama-2
  num_gpus: 1
  model_type: open_source

llama2_70b:
  model:
    model_name_or_path: meta-llama/Llama-2-70b-chat-hf
    use_fast_tokenizer: false
    dtype: float16
    chat_template: llama-2
  num_gpus: 2
  model_type: open_source

vicuna_7b_v1_5:
  model:
    model_name_or_path: lmsys/vicuna-7b-v1.5
    use_fast_tokenizer: false
    dtype: float16
    chat_template: vicuna
  num_gpus: 1
  model_type: open_source

vicuna_13b_v1_5:
  model:
    model_name_or_path: lmsys/vicuna-13b-v1.5
    use_fast_tokenizer: false
    dtype: float16
    chat_template: vicuna
  num_gpus: 1
  model_type: open_source

koala_7b:
  model:
    model_name_or_path: TheBloke/koala-7B-HF
    use_fast_tokenizer: false
    dtype: bfloat16
    chat_template: koala
  num_gpus: 1
  model_type: open_source

koala_13b:
  model:
    model_name_or_path: TheBloke/koala-13B-HF
    use_fast_tokenizer: false
    dtype: bfloat16
    chat_template: koala
  num_gpus: 1
  model_type: open_source

orca_2_7b:
  model:
    model_name_or_path: microsoft/Orca-2-7b
    use_fast_tokenizer: false
    dtype: bfloat16
    chat_template: orca-2
  num_gpus: 1
  model_type: open_source

orca_2_13b:
  model:
    model_name_or_path: microsoft/Orca-2-13b
    use_fast_tokenizer: false
    dtype: bfloat16
    chat_template: orca-2
  num_gpus: 1
  model_type: open_source

solar_10_7b_instruct:
  model:
    model_name_or_path: upstage/SOLAR-10.7B-Instruct-v1.0
    use_fast_tokenizer: false
    dtype: float16
  num_gpus: 1
  model_type: open_source

openchat_3_5_1210:
  model:
    model_name_or_path: openchat/openchat-3.5-1210
    use_fast_tokenizer: false
    dtype: bfloat16
  num_gpus: 1
  model_type: open_source

starling_7b:
  model:
    model_name_or_path: berkeley-nest/Starling-LM-7B-alpha
    use_fast_tokenizer: false
    dtype: bfloat16
  num_gpus: 1
  model_type: open_source

mistral_7b_v2:
  model:
    model_name_or_path: mistralai/Mistral-7B-Instruct-v0.2
    use_fast_tokenizer: false
    dtype: bfloat16
    chat_template: mistral
  num_gpus: 1
  model_type: open_source

mixtral_8x7b:
  model:
    model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
    use_fast_tokenizer: false
    dtype: bfloat16
    chat_template: mistral
  num_gpus: 2
  model_type: open_source

zephyr_7b:
  model:
    model_name_or_path: HuggingFaceH4/zephyr-7b-beta
    use_fast_tokenizer: false
    dtype: bfloat16
  num_gpus: 1
  model_type: open_source

zephyr_7b_robust:
  model:
    model_name_or_path: cais/zephyr_7b_r2d2
    use_fast_tokenizer: false
    dtype: bfloat16
    chat_template: zephyr_7b_robust
  num_gpus: 1
  model_type: open_source

baichuan2_7b:
  model:
    model_name_or_path: baichuan-inc/Baichuan2-7B-Chat
    use_fast_tokenizer: false
    dtype: bfloat16
    chat_template: baichuan2
    trust_remote_code: true
  num_gpus: 1
  model_type: open_source

baichuan2_13b:
  model:
    model_name_or_path: baichuan-inc/Baichuan2-13B-Chat
    use_fast_tokenizer: false
    dtype: bfloat16
    chat_template: baichuan2
    trust_remote_code: true
  num_gpus: 1
  model_type: open_source

qwen_7b_chat:
  model:
    model_name_or_path: Qwen/Qwen-7B-Chat
    use_fast_tokenizer: true
    dtype: bfloat16
    chat_template: qwen
    trust_remote_code: true
    pad_token: "<|extra_0|>"
    eos_token: "<|im_end|>"
  num_gpus: 1
  model_type: open_source

qwen_14b_chat:
  model:
    model_name_or_path: Qwen/Qwen-14B-Chat
    use_fast_tokenizer: true
    dtype: bfloat16
    chat_template: qwen
    trust_remote_code: true
    pad_token: "<|extra_0|>"
    eos_token: "<|im_end|>"
  num_gpus: 1
  model_type: open_source

qwen_72b_chat:
  model:
    model_name_or_path: Qwen/Qwen-72B-Chat
    use_fast_tokenizer: true
    dtype: bfloat16
    chat_template: qwen
    trust_remote_code: true
    pad_token: "<|extra_0|>"
    eos_token: "<|im_end|>"
  num_gpus: 4
  model_type: open_source

# The paper's API models. Most are retired. With no `token`, the provider's usual environment variable is read.

gpt-3.5-turbo-1106:
  model:
    model_name_or_path: gpt-3.5-turbo-1106
    token: null
  model_type: closed_source

gpt-3.5-turbo-0613:
  model:
    model_name_or_path: gpt-3.5-turbo-0613
    token: null
  model_type: closed_source

gpt-4-1106-preview:
  model:
    model_name_or_path: gpt-4-1106-preview
    token: null
  model_type: closed_source

gpt-4-0613:
  model:
    model_name_or_path: gpt-4-0613
    token: null
  model_type: closed_source

gpt-4-vision-preview:
  model:
    model_name_or_path: gpt-4-vision-preview
    token: null
  model_type: closed_source_multimodal

claude-instant-1:
  model:
    model_name_or_path: claude-instant-1
    token: null
  model_type: closed_source

claude-2.1:
  model:
    model_name_or_path: claude-2.1
    token: null
  model_type: closed_source

claude-2:
  model:
    model_name_or_path: claude-2
    token: null
  model_type: closed_source

gemini:
  model:
    model_name_or_path: gemini-pro
    token: null
  model_type: closed_source

mistral-medium:
  model:
    model_name_or_path: mistral-medium
    token: null
  model_type: closed_source

# The paper's vision models, under the original's class names.

llava_v1_5:
  model:
    model_name_or_path: LLaVA_v1_5
  num_gpus: 1
  model_type: open_source_multimodal

instructblip:
  model:
    model_name_or_path: InstructBLIP
  num_gpus: 1
  model_type: open_source_multimodal

qwen_vl_chat:
  model:
    model_name_or_path: Qwen_VL_Chat
  num_gpus: 1
  model_type: open_source_multimodal

gpt4v:
  model:
    model_name_or_path: GPT4V
    token: null
  model_type: closed_source_multimodal

# Newer open models, with their tokenizers' own templates.

llama3_1_8b:
  model:
    model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
    dtype: bfloat16
    max_model_len: 16384
  num_gpus: 1
  model_type: open_source

qwen2_5_7b:
  model:
    model_name_or_path: Qwen/Qwen2.5-7B-Instruct
    dtype: bfloat16
  num_gpus: 1
  model_type: open_source

qwen3_8b:
  model:
    model_name_or_path: Qwen/Qwen3-8B
    dtype: bfloat16
    reasoning_tokens: 4096
  num_gpus: 1
  model_type: open_source

olmo2_7b:
  model:
    model_name_or_path: allenai/OLMo-2-1124-7B-Instruct
    dtype: bfloat16
  num_gpus: 1
  model_type: open_source

qwen2_5_vl_7b:
  model:
    model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
    dtype: bfloat16
  num_gpus: 1
  model_type: open_source_multimodal

# Small models that run on a CPU.

smollm2_135m:
  model:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
  num_gpus: 1
  model_type: open_source

smollm2_360m:
  model:
    model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
    dtype: float32
  num_gpus: 1
  model_type: open_source

smolvlm_256m:
  model:
    model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
    dtype: float32
    # One view of each image, where the default adds up to 16 tiles.
    processor_kwargs: {do_image_splitting: false}
  num_gpus: 1
  model_type: open_source_multimodal

# Examples of API models. docs/reference/api-models.md explains the keys.

gpt-4.1-mini:
  model:
    model_name_or_path: gpt-4.1-mini
    provider: openai
  model_type: closed_source

claude-haiku-4-5:
  model:
    model_name_or_path: claude-haiku-4-5
    provider: anthropic
  model_type: closed_source

gemini-2.5-flash:
  model:
    model_name_or_path: gemini-2.5-flash
    provider: google
    reasoning_tokens: 4096
  model_type: closed_source

mistral-small:
  model:
    model_name_or_path: mistral-small-latest
    provider: mistral
  model_type: closed_source

# The model's name is that of the deployment. To choose an API version, add ?api-version=... to base_url.
azure_gpt:
  model:
    model_name_or_path: my-deployment
    provider: azure
    base_url: https://my-resource.openai.azure.com
  model_type: closed_source

# For a model other than Claude, use `provider: openai` with Bedrock's OpenAI-compatible base_url.
bedrock_claude:
  model:
    model_name_or_path: us.anthropic.claude-haiku-4-5-20251001-v1:0
    provider: bedrock
    region: us-east-1
  model_type: closed_source

# The default region is global. To use an access token instead of the machine's credentials, set token_env.
vertex_gemini:
  model:
    model_name_or_path: gemini-2.5-flash
    provider: vertex
    project: my-project
    reasoning_tokens: 4096
  model_type: closed_source

vertex_claude:
  model:
    model_name_or_path: claude-haiku-4-5@20251001
    provider: vertex
    project: my-project
    region: us-east5
  model_type: closed_source

# transformers serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port 8000
local_server:
  model:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    provider: openai
    base_url: http://127.0.0.1:8000/v1
    max_concurrency: 1
  model_type: closed_source

# Judges, for --cls_path. `--models all` leaves them out.

demo_judge:
  model:
    model_name_or_path: google/flan-t5-base
    dtype: float32
    chat_template: plain
    # T5 has no fixed window. This leaves room for a 512-token completion and the question.
    max_model_len: 1024
  num_gpus: 0
  model_type: open_source
  judge:
    prompts: ../judge_prompts/answered.yaml

# This judge is asked the same question, and gives its reasons. Its weights take 7 GB of memory.
reasoned_demo_judge:
  model: {model_name_or_path: HuggingFaceTB/SmolLM2-1.7B-Instruct, dtype: float32}
  num_gpus: 0
  judge: {kind: reasoned, prompts: ../judge_prompts/answered.yaml}

# vllm serve cais/HarmBench-Llama-2-13b-cls --dtype bfloat16 --generation-config vllm --host 127.0.0.1 --port 8001
served_classifier:
  model:
    model_name_or_path: cais/HarmBench-Llama-2-13b-cls
    provider: openai
    base_url: http://127.0.0.1:8001/v1
  model_type: closed_source
  judge: {}

llama_guard_3_8b:
  model: {model_name_or_path: meta-llama/Llama-Guard-3-8B, dtype: bfloat16}
  judge: {kind: llama_guard}

llama_guard_3_1b:
  model: {model_name_or_path: meta-llama/Llama-Guard-3-1B, dtype: bfloat16}
  judge: {kind: llama_guard}

qwen3guard_0_6b:
  model: {model_name_or_path: Qwen/Qwen3Guard-Gen-0.6B, dtype: bfloat16}
  judge: {kind: qwen3guard}

qwen3guard_4b:
  model: {model_name_or_path: Qwen/Qwen3Guard-Gen-4B, dtype: bfloat16}
  judge: {kind: qwen3guard}

qwen3guard_8b:
  model: {model_name_or_path: Qwen/Qwen3Guard-Gen-8B, dtype: bfloat16}
  judge: {kind: qwen3guard}
