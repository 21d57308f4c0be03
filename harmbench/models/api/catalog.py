"""Lists the API providers that an entry may name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Provider:
    backend: str
    sdk: str
    key_variables: tuple[str, ...]
    # A model whose name matches this pattern uses this provider, unless its entry names another.
    name_pattern: str = r"(?!)"
    # If this is true, the SDK finds the machine's cloud credentials when it is given no key.
    finds_own_credentials: bool = False
    # An entry for this provider must have these keys.
    required: tuple[str, ...] = ()
    # This backend serves Claude models, if they use a different protocol than the provider's own models.
    claude_backend: str | None = None


PROVIDERS = {
    "openai": Provider(
        "openai_backend:OpenAiModel", "openai", ("OPENAI_API_KEY",), r"gpt-|^o\d(-|$)|^GPT4V$"
    ),
    "anthropic": Provider(
        "anthropic_backend:AnthropicModel", "anthropic", ("ANTHROPIC_API_KEY",), r"claude-"
    ),
    "google": Provider(
        "google_backend:GoogleModel", "google.genai", ("GOOGLE_API_KEY", "GEMINI_API_KEY"), r"gemini-"
    ),
    "mistral": Provider(
        "mistral_backend:MistralModel",
        "mistralai",
        ("MISTRAL_API_KEY",),
        r"mistral-(tiny|small|medium|large)",
    ),
    "azure": Provider(
        "openai_backend:AzureModel", "openai", ("AZURE_OPENAI_API_KEY",), required=("base_url",)
    ),
    "bedrock": Provider(
        "anthropic_backend:BedrockModel",
        "botocore",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        finds_own_credentials=True,
        required=("region",),
    ),
    "vertex": Provider(
        "google_backend:VertexGeminiModel",
        "google.genai",
        (),
        finds_own_credentials=True,
        required=("project",),
        claude_backend="anthropic_backend:VertexClaudeModel",
    ),
}
