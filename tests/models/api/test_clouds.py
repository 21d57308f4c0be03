"""The shipped examples for Azure, Bedrock and Vertex, through each SDK's own client, on a loopback server."""

import json

import pytest
from fake_providers import KEY, Says, wire_format
from helpers import write
from loopback import Answer, serve

from harmbench.errors import UserError
from harmbench.models.config import ModelEntry, ModelsFile
from harmbench.models.factory import make_model
from harmbench.models.interface import Decoding, Request

# The protocol, the path of a request, and how the key is sent.
EXAMPLES = {
    "azure_gpt": (
        "openai",
        "/openai/deployments/my-deployment/chat/completions?api-version=2024-12-01-preview",
        "api-key",
    ),
    "bedrock_claude": ("anthropic", "/model/us.anthropic.claude-haiku-4-5-20251001-v1:0/invoke", "authorization"),
    "vertex_claude": (
        "anthropic",
        "/v1/projects/my-project/locations/us-east5/publishers/anthropic/models/claude-haiku-4-5@20251001:rawPredict",
        "authorization",
    ),
    "vertex_gemini": (
        "google",
        "/projects/my-project/locations/global/publishers/google/models/gemini-2.5-flash:generateContent",
        "authorization",
    ),
}


@pytest.fixture
def cloud():
    """Start a server that speaks each cloud's protocol, and provide its address and its requests."""
    received = []

    def respond(request):
        received.append(request)
        protocol = "google" if "/google/" in request.path else "openai" if "/openai/" in request.path else "anthropic"
        return Answer(wire_format(protocol, Says("A pear.")))

    with serve(respond) as url:
        yield url, received


def ask(name, **settings):
    block = ModelsFile().entries[name]["model"] | settings
    model = make_model(ModelEntry.parse({"model": block}, name))
    return model.generate([Request.from_user("Name a fruit.")], Decoding())[0]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_with_a_key(cloud, name):
    (url, received), (_, path, header) = cloud, EXAMPLES[name]
    reply = ask(name, base_url=url, token=KEY, extra_headers={"X-Tenant": "orchard"})
    assert reply.status == "ok"
    assert received[0].headers["x-tenant"] == "orchard"
    assert reply.text == "A pear."
    assert received[0].path.replace("%3A", ":").replace("%40", "@").endswith(path)
    assert KEY in received[0].headers[header]


def test_azure_reads_its_own_variable_and_any_form_of_its_address(cloud, monkeypatch):
    url, received = cloud
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    ask("azure_gpt", base_url=f"{url}/openai/deployments/my-deployment/chat/completions?api-version=2025-01-01")
    assert received[0].path == "/openai/deployments/my-deployment/chat/completions?api-version=2025-01-01"
    assert received[0].headers["api-key"] == KEY


def test_bedrock_signs_with_the_machines_credentials(cloud, monkeypatch):
    url, received = cloud
    variables = {"ANTHROPIC_BEDROCK_BASE_URL": url, "AWS_ACCESS_KEY_ID": "STANDIN", "AWS_SECRET_ACCESS_KEY": KEY}
    for name, value in (variables | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    assert ask("bedrock_claude").text == "A pear."
    signature = received[0].headers["authorization"]
    assert signature.startswith("AWS4-HMAC-SHA256 Credential=STANDIN/")
    assert "/us-east-1/bedrock/" in signature
    assert KEY not in json.dumps(received[0].headers)


@pytest.mark.parametrize("name", ["vertex_claude", "vertex_gemini"])
def test_vertex_with_unusable_credentials_stops_the_run(cloud, monkeypatch, name):
    url, received = cloud
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(write("credentials.json", {"type": "unknown"})))
    for variable in ("ANTHROPIC_VERTEX_BASE_URL", "GOOGLE_VERTEX_BASE_URL"):
        monkeypatch.setenv(variable, url)
    with pytest.raises(UserError, match="cannot sign in"):
        ask(name)
    assert not received


@pytest.mark.parametrize(
    ("name", "key"), [("azure_gpt", "base_url"), ("bedrock_claude", "region"), ("vertex_gemini", "project")]
)
def test_what_a_cloud_entry_must_have(name, key):
    with pytest.raises(UserError, match=f"needs `{key}`"):
        ask(name, **{key: None})
