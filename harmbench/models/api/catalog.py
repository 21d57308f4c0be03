"""The providers that an entry may name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Provider:
    backend: str
    sdk: str
    key_variables: tuple[str, ...]
    # The model names that mean this provider when an entry does not say.
    name_pattern: str = r"(?!)"
    # Whether the SDK finds the machine's own cloud credentials when it has no key.
    signs_in_itself: bool = False
    # The keys that an entry must have.
    required: tuple[str, ...] = ()
    # Where Claude has another protocol than the provider's own models.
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
        signs_in_itself=True,
        required=("region",),
    ),
    "vertex": Provider(
        "google_backend:VertexGeminiModel",
        "google.genai",
        (),
        signs_in_itself=True,
        required=("project",),
        claude_backend="anthropic_backend:VertexClaudeModel",
    ),
}
