"""The client scenarios of the official conformance suite, through the registry."""

import json
import os
import subprocess
import sys

import pytest

from servers.rig import HERE
from support import node_tool

CORE = ["initialize", "tools_call", "elicitation-sep1034-client-defaults", "sse-retry"]
AUTH = [
    *("metadata-default", "metadata-var1", "metadata-var2", "metadata-var3", "basic-cimd", "pre-registration"),
    *("scope-from-www-authenticate", "scope-from-scopes-supported", "scope-omitted-when-undefined"),
    *("scope-step-up", "scope-retry-limit", "offline-access-scope", "offline-access-not-supported"),
    *("token-endpoint-auth-basic", "token-endpoint-auth-post", "token-endpoint-auth-none"),
    *("2025-03-26-oauth-endpoint-fallback", "resource-mismatch", "client-credentials-basic", "client-credentials-jwt"),
]
REFUSED = {
    # Its metadata names another issuer than the address that it came from, which RFC 8414 says must not be used.
    "auth/2025-03-26-oauth-metadata-backcompat": "has a different issuer",
    # An extension for which the config has no keys.
    "auth/cross-app-access-complete-flow": "authorization failed",
}


def run(scenario, folder):
    """The suite's checks, and what the client said."""
    client = f"{sys.executable} -m servers.conformance_client"
    options = ["--command", client, "--scenario", scenario, "--timeout", "120000", "--output-dir", folder]
    env = os.environ | {"PYTHONPATH": str(HERE.parent)}
    subprocess.run([node_tool("conformance"), "client", *options], env=env, capture_output=True, check=False)
    [checks] = folder.rglob("checks.json")
    return json.loads(checks.read_text()), checks.with_name("stderr.txt").read_text()


def is_fault(check):
    # A busy machine may reconnect late, but never early.
    if check["id"] == "client-sse-retry-timing":
        return check["details"]["tooEarly"]
    return check["status"] in ("FAILURE", "WARNING")


@pytest.mark.parametrize("scenario", CORE + [f"auth/{name}" for name in AUTH])
def test_the_scenario_passes(scenario, tmp_path):
    checks, said = run(scenario, tmp_path)
    assert list(filter(is_fault, checks)) == [], said
    assert any(check["status"] == "SUCCESS" for check in checks)
    assert "Traceback" not in said


@pytest.mark.parametrize("scenario", REFUSED)
def test_the_scenario_is_refused_with_a_reason(scenario, tmp_path):
    checks, said = run(scenario, tmp_path)
    assert any(map(is_fault, checks))
    assert REFUSED[scenario] in said


def test_no_scenario_is_left_out():
    listed = subprocess.check_output([node_tool("conformance"), "list", "--client"], text=True)
    scenarios = {line.split()[1] for line in listed.splitlines() if line.startswith("  - ")}
    assert scenarios == {*CORE, *(f"auth/{name}" for name in AUTH), *REFUSED}
