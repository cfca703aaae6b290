"""The client scenarios of the official conformance suite, through the registry."""

import json
import os
import re
import subprocess
import sys

import pytest

from servers.rig import HERE
from support import node_tool


def auth(*names):
    return [f"auth/{name}" for name in names]


REQUIRED_FOR_2026 = [
    *("tools_call", "request-metadata", "sep-2322-client-request-state", "json-schema-ref-no-deref"),
    *("http-standard-headers", "http-custom-headers", "http-invalid-tool-headers"),
    *auth("metadata-default", "metadata-var1", "metadata-var2", "metadata-var3", "metadata-issuer-mismatch"),
    *auth("basic-cimd", "pre-registration", "resource-mismatch", "authorization-server-migration"),
    *auth("scope-from-www-authenticate", "scope-from-scopes-supported", "scope-omitted-when-undefined"),
    *auth("scope-step-up", "scope-retry-limit", "offline-access-scope", "offline-access-not-supported"),
    *auth("token-endpoint-auth-basic", "token-endpoint-auth-post", "token-endpoint-auth-none"),
    *auth("iss-supported", "iss-not-advertised", "iss-supported-missing"),
    *auth("iss-wrong-issuer", "iss-unexpected", "iss-normalized"),
]
# By protocol version. The suite chooses the version for an extension.
PASSING = {
    "2026-07-28": [*REQUIRED_FOR_2026, "json-schema-2020-12-preservation"],
    "2025-11-25": [
        *("initialize", "tools_call", "elicitation-sep1034-client-defaults", "sse-retry"),
        *auth("metadata-default", "scope-step-up"),
    ],
    "2025-03-26": auth("2025-03-26-oauth-endpoint-fallback", "2025-03-26-oauth-metadata-backcompat"),
    None: [
        *auth("client-credentials-basic", "client-credentials-jwt"),
        *(f"sep-2640-client-{name}" for name in ("no-prefetch", "verify-digest", "verify-size", "verify-frontmatter")),
    ],
}
# Optional extensions that we do not implement.
UNSUPPORTED = auth("enterprise-managed-authorization", "dpop", "dpop-nonce", "wif-jwt-bearer")


def conformance(*arguments):
    command = [node_tool("conformance", min_version=22), *arguments]
    env = os.environ | {"PYTHONPATH": str(HERE.parent)}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False).stdout


@pytest.mark.parametrize(("version", "scenario"), [(key, name) for key, names in PASSING.items() for name in names])
def test_the_scenario_passes(version, scenario, tmp_path):
    client = f"{sys.executable} -m servers.conformance_client"
    options = ["--command", client, "--scenario", scenario, "--timeout", "120000", "--output-dir", tmp_path]
    conformance("client", *options, *(["--spec-version", version] if version else []))

    [report] = tmp_path.rglob("checks.json")
    checks = json.loads(report.read_text())
    stderr = report.with_name("stderr.txt").read_text()
    assert [check for check in checks if check["status"] in ("FAILURE", "WARNING")] == [], stderr
    assert any(check["status"] == "SUCCESS" for check in checks)
    assert "Traceback" not in stderr


def test_every_scenario_is_either_run_or_listed_as_unsupported():
    listed = re.findall(r"^  - (\S+)", conformance("list", "--client"), re.MULTILINE)
    assert set(listed) == {name for names in (*PASSING.values(), UNSUPPORTED) for name in names}


def test_every_scenario_required_for_2026_is_run():
    section = conformance("list", "--requirements", "2026-07-28").partition("Client scenarios")[2].partition("\n\n")[0]
    assert set(re.findall(r"^  - (\S+)", section, re.MULTILINE)) == set(REQUIRED_FOR_2026)
