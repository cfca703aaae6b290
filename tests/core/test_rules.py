"""Conditions on arguments in `deny`, `ask` and `auto_approve`."""

import posixpath
import random
from dataclasses import replace

import pytest

from skillrack import ConfigError, Context, Policy, Registry, tool
from support import echo_entry, names

SCHEMA = {
    "properties": {
        "mode": {"default": "overwrite"},
        "options": {"type": "object", "properties": {"recursive": {"default": True}}},
    }
}


@pytest.fixture(scope="module")
def registry():
    with Registry(tools=[tool(name="t", input_schema=SCHEMA)(lambda **arguments: "ran")]) as registry:
        yield registry


def decision(view, arguments):
    return view.call_sync("t", arguments).decision


@pytest.mark.parametrize(
    ("conditions", "arguments", "matches"),
    [
        ("path=/app/*", {"path": "/app/a"}, True),
        ("path=/app/*", {"path": "/app/a/b"}, False),
        ("path=/app/**", {"path": "/app/a/b"}, True),
        ("path=/app/**", {"path": "/app"}, True),
        ("path=/app/**", {"path": "/application"}, False),
        ("path=/app/**", {"path": "notes.txt"}, False),
        ("path=/app/**/key", {"path": "/app/key"}, True),
        ("path=**/.env", {"path": ".env"}, True),
        ("path=**/.env", {"path": "my.env"}, False),
        ("path=.env", {"path": "/app/.env"}, True),
        ("path=/app/secrets/**", {"path": "../secrets/key"}, True),
        ("path=/home/ann/.ssh/**", {"path": "~/.ssh/id"}, True),
        ("path=~/.ssh/**", {"path": "/home/ann/.ssh/id"}, True),
        ("path=/etc/passwd", {"path": "//etc/./x/../PASSWD/"}, True),
        ("path=/etc/passwd", {"path": "file:///etc/%70asswd"}, True),
        ("path=/etc/passwd", {"path": " /etc/passwd\n"}, True),
        ("path=/etc/passwd", {"path": "/etc/passwd\0.png"}, True),
        (r"path=C:\Users\**", {"path": "c:/users/ann"}, True),
        ("path=/données/**", {"path": "/DONNE\u0301ES/a"}, True),
        ("url=https://intranet/**", {"url": "HTTPS://intranet/a"}, True),
        *(
            ("url=https://bad.example/admin/**", {"url": url}, True)
            for url in (
                *("https://bad.example:443/admin", "https://ann:pw@BAD.example./admin/a", "bad.example/admin/a"),
                *("https:\\\\bad.example\\admin", "https:bad.example/admin", " ht\ttps://bad%2eexample/admin?a"),
                *("https://bad\u3002example:0443/../x/%2e%2E/admin#a", "https://good.example\\@bad.example/admin"),
                *("https://[@bad.example/admin", "https://\u2100@bad.example/admin", "https://bad.example:+443/admin"),
                *("https://" + "\xad" * 3000 + "bad.example/admin", f"https://bad.example:{'0' * 5000}443/admin"),
            )
        ),
        ("url=https://bad.example/admin/**", {"url": "https://bad.example/other"}, False),
        ("url=https://bad.example/**", {"url": "https://bad.example.org/"}, False),
        ("url=https://*.bücher.example/**", {"url": "https://a.xn--bcher-kva.example"}, True),
        *(
            ("*=http://127.0.0.1:8080/**", {"a": f"http://{address}:8080/"}, True)
            for address in ("2130706433", "0x7f.1", "[::ffff:127.0.0.1]")
        ),
        ("*=http://127.0.0.1:8080/**", {"a": "http://127.0.0.1:9090/"}, False),
        ("*=**/.env", {"paths": '["/app/\\u002eenv"]'}, True),
        ("*=**/.env", {"text": "a" + "\u0301" * 300_000 + "\u0316" * 300_000}, False),
        ("*=**/.env", {"text": "[" * 5000}, True),
        ("*=**/.env", {"text": '["\\ud800"]'}, False),
        ("*=https://bad.example/**", {"text": "a" + "\u0301" * 100_000 + "\u0316" * 100_000}, False),
        ("*=/app/secrets/**", {"name": '../secrets/.."'}, True),
        ("extra.force=true", {"extra": ' {"force": true, "force": false}'}, True),
        ("extra.force=true", {"extra": '"{\\"force\\": true}"'}, True),
        ("extra.force=true", {"extra": '{"force": false}'}, False),
        ("count=5", {"count": "5.0"}, True),
        ("*=**/.env", {"text": "7" * 5000}, False),
        ("path=/etc/**", {"PATH": "/etc/a"}, True),
        ("path=/etc/**", {"path": ["/tmp/a", "/etc/a"]}, True),
        ("path=/etc/**", {"path": "x" * 1_000_001}, True),
        ("path=/etc/**", {"path": "x" * 1_000_000}, False),
        ("path=/etc/**", {"other": "/etc/a"}, False),
        ("edits.path=/etc/**", {"edits": [{"path": "/a"}, {"path": "/etc/a"}]}, True),
        ("edits.path=/etc/**", {"edits.path": "/etc/a"}, True),
        ("*=**/.env", {"a": [{"b": {"c": "x/.env"}}]}, True),
        ("*=**/.env", {"files": {"x/.env": "text"}}, True),
        ("*=**/.env", {"text": "never commit .env\n" * 1000}, False),
        ("*=overwrite", {}, True),
        ("mode=overwrite", {}, True),
        ("mode=overwrite", {"mode": None}, True),
        ("mode=overwrite", {"MODE": "append"}, True),
        ("mode=overwrite", {"mode": "append"}, False),
        ("options.recursive=true", {}, True),
        ("options.recursive=true", {"options": {"recursive": False}}, False),
        ("count=5", {"count": 5.0}, True),
        ("count=5.0", {"count": 5}, True),
        ("count=5", {"count": 50}, False),
        ('tags=["a", "b"]', {"tags": ["a", "b"]}, True),
        ("repo=acme/**, force=true", {"repo": "acme/api", "force": True}, True),
        ("repo=acme/**, force=true", {"repo": "acme/api", "force": False}, False),
        ('text="a, b=c"', {"text": "a, b=c"}, True),
        ("text=a, b", {"text": "a, b"}, True),
        ("text=2[*]3", {"text": "2x3"}, False),
        ('text=""', {"text": ""}, True),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_restricting_rule_errs_towards_matching(registry, conditions, arguments, matches):
    rule = f"t({conditions})"
    denied = decision(registry.view(policy=Policy("full", deny=rule)), arguments)
    asked = decision(registry.view(policy=Policy("full", ask=rule)), arguments)
    assert denied == ("denied" if matches else "allowed")
    assert asked == ("approval_required" if matches else "allowed")


@pytest.mark.parametrize(
    ("conditions", "arguments", "matches"),
    [
        ("path=/app/**", {"path": "/app/a/b c.txt"}, True),
        ("path=/app/**", {"path": "/app/./a//é"}, True),
        *(
            ("path=/app/**", {"path": f"/app/{name}"}, True)
            for name in ("(shop)/page.tsx", "[...slug]/a..b", "$id.tsx", "Q&A;1.md")
        ),
        *(
            ("path=/app/**", {"path": f"/app/{name}"}, False)
            for name in (".gitignore", ".git/config", "a/.env", "a\\.git", "%2egit/x", "a%2f.git", "\uff0egit/x")
        ),
        ("path=*", {"path": ' ".env"'}, False),
        ("path=/app/*.env", {"path": "/app/.env"}, False),
        ("path=/app/.github/**", {"path": "/app/.github/ci.yml"}, True),
        ("path=/app/**/.gitignore", {"path": "/app/a/.gitignore"}, True),
        ("edits.filePath=/app/**", {"edits": [{"filePath": "/app/(a)"}]}, True),
        ("target=*", {"target": "all; id"}, False),
        ("target=/app/**", {"target": "/app/(a)"}, True),
        ("route=/app/**", {"route": "/app/(a)"}, False),
        ("uri=file:///app/**", {"uri": "file:///app/a%20b"}, True),
        ("uri=file:///app/**", {"uri": "file:///app/%2egit/config"}, False),
        *(
            ("url=https://*.example.com/**", {"url": url}, True)
            for url in ("https://a.example.com", "HTTPS://A.b.Example.com:443/x?a=1&b=(2)", "https://a.example.com?q")
        ),
        *(
            ("url=https://*.example.com/**", {"url": f"https://{rest}"}, False)
            for rest in (
                *(f"other.test{separator}.example.com/x" for separator in ("?", "#", "/", "\\", "\t", "%2f", " ")),
                *("a.example.com@other.test/", "a.example.com:8443/", "a.example.com/$(id)", "example.com/"),
            )
        ),
        ("url=https://**.example.com/**", {"url": "https://other.test/.example.com/x"}, False),
        ("url=http://localhost:*/**", {"url": "http://localhost:3000/a"}, True),
        ("url=http://localhost:*/**", {"url": "http://localhost:1@other.test/a"}, False),
        ("url=https://**", {"url": "https://any.test:8443/a/b"}, True),
        ("url=https://example.com/docs/**", {"url": "https://example.com/docs/%2e%2e/admin"}, False),
        ("url=https://example.com/docs/**", {"url": "https://example.com/docs/.\t./admin"}, False),
        ("uri=file:///app/**", {"uri": "file:///app/a/\t.git/config"}, False),
        ("dsn=postgres://app@db/*", {"dsn": "postgres://app@db/test"}, True),
        ("dsn=postgres://app@db/*", {"dsn": "postgres://root@db/test"}, False),
        ("path=/app/**", {"path": "/app/."}, False),
        ("path=/app/**", {"path": "/APP/a"}, False),
        ("path=/app/**", {"path": "/app/../etc"}, False),
        ("path=/app/**", {"path": "/app/a/../b"}, False),
        ("path=/app/**", {"path": "/app/..\\etc"}, False),
        ("path=/app/**", {"path": "/app/%2e%2e/etc"}, False),
        ("path=/app/**", {"path": "/app/\uff0e\uff0e/etc"}, False),
        ("path=/app/**", {"path": "/app/a\n/etc/b"}, False),
        ("path=/app/**", {"path": "/app/" + "x" * 1_000_000}, False),
        ("path=/app/.*", {"path": "/app/.."}, False),
        ("path=/app/*/x", {"path": "/app/./x"}, False),
        ("path=./**", {"path": "./a"}, True),
        ("path=./**", {"path": "/etc/a"}, False),
        ("path=../common/*", {"path": "../common/a"}, True),
        ("path=../common/*", {"path": "\0/common/a"}, False),
        ("path=**/x", {"path": "x"}, True),
        ("path=**", {}, False),
        ("path=**", {"path": None}, False),
        ("path=**", {"path": {"a": "b"}}, False),
        ("path=**", {"PATH": "a"}, False),
        ("path=/app/**", {"path": "/app/a", "Path": "/etc/a"}, False),
        ("path=/app/**", {"path": ["/app/a", "/app/b"]}, True),
        ("path=/app/**", {"path": ["/app/a", "/etc/b"]}, False),
        ("path=/app/**", {"path": []}, False),
        ("edits.path=/app/**", {"edits": [{"path": "/app/a"}]}, True),
        ("edits.path=/app/**", {"edits": [{"path": "/app/a"}, {}]}, False),
        ("edits.path=/app/**", {"edits": {"path": "/app/a"}, "edits.path": "/etc/a"}, False),
        ("mode=overwrite", {}, False),
        ("url=https://example.com/**", {"url": "https://example.com/a?b=1"}, True),
        ("url=https://example.com/**", {"url": "https://example.com.evil/a"}, False),
        ("command=git status*", {"command": "git status --short"}, True),
        *(
            ("command=git status*", {"command": f"git status{tail}"}, False)
            for tail in ("; id", " && id", " | id", " `id`", " $(id)", " > a", " < a", "\nid", "\rid")
        ),
        ("command=make && make test", {"command": "make && make test"}, True),
        ("command=ls [*]", {"command": "ls *"}, True),
        ("command=ls [*]", {"command": "ls a"}, False),
        ("force=false", {"force": False}, True),
        ("force=false", {"force": 0}, False),
        ("parent=null", {"parent": None}, True),
        ('args=["-n", "1"]', {"args": ["-n", "1"]}, True),
        ('args=["-n", "1"]', {"args": ["-n", "2"]}, False),
        ("a=1, b=2", {"a": 1, "b": 2}, True),
        ("a=1, b=2", {"a": 1}, False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_approving_rule_errs_against_matching(registry, conditions, arguments, matches):
    view = registry.view(policy=Policy(auto_approve=f"t({conditions})"))
    assert decision(view, arguments) == ("allowed" if matches else "approval_required")


def test_the_conditions_of_different_rules_are_not_mixed(registry):
    rules = [f"t(a={n}, b={n})" for n in range(9)]
    for arguments, matches in (({"a": 3, "b": 3}, True), ({"a": 3, "b": 4}, False)):
        assert (decision(registry.view(policy=Policy(auto_approve=rules)), arguments) == "allowed") == matches
        assert (decision(registry.view(policy=Policy("full", deny=rules)), arguments) == "denied") == matches


@pytest.mark.parametrize(
    ("key", "rule", "hint"),
    [
        ("deny", "read(.env)", r"read\(FIELD=\.env\)"),
        ("deny", "read()", r"read\(FIELD=VALUE\)"),
        ("deny", "read(path=.env", "must end the rule"),
        ("deny", "read(path=.env)x", "must end the rule"),
        ("deny", "read(path==.env)", "FIELD=VALUE"),
        ("deny", "read(a=1, path!=.env)", "FIELD=VALUE"),
        ("deny", "read(path=)", "a value"),
        ("deny", "(path=.env)", "Start it with a tool"),
        ("deny", "server:files(.env)", "FIELD="),
        ("ask", r'read(path="C:\Users")', "backslash"),
        ("allow", "read(path=a)", "Only deny, ask and auto_approve"),
        ("auto_approve", "read_*(path=a)", "by name"),
        ("auto_approve", "read(*=a)", "Name the field"),
        ("deny", "read(path=**/*.{bak,old})", "one rule for each"),
        ("deny", "write(path=!out/**)", "name what may run"),
        ("deny", "*(*=**/*.{pem, key})", "one rule for each"),
        ("auto_approve", "read(file=/{a,b}/*)", "one rule for each"),
    ],
)
def test_a_malformed_rule_is_refused_with_the_right_spelling(key, rule, hint):
    with pytest.raises(ConfigError, match=hint):
        Policy(**{key: rule})


async def test_parentheses_in_a_servers_id_are_no_conditions():
    async with Registry(config={"servers": {"files (work)": echo_entry()}}) as registry:
        assert names(registry.view(policy=Policy(deny="server:files (work)"))) == []
        assert len(names(registry.view(policy=Policy(deny="files (work)__read")))) == 2


async def test_rules_see_the_final_arguments_on_every_path_and_are_named():
    async def rewrite(call, proceed):
        return await proceed(replace(call, arguments={"path": f"/{call.arguments['path']}"}))

    config = {
        "servers": {"s": echo_entry(auto_approve=["delete(path=/tmp/**)"])},
        "policy": {"deny": ["s__*(path=/etc/**)"], "fixed_arguments": {"s__write": {"owner": "acme"}}},
        "profiles": {"careful": {"ask": ["server:s(owner=acme)", "*__read"]}},
    }
    async with Registry(config=config, middleware=[rewrite]) as registry:
        compact = registry.view(compact=True, approve=lambda _: True)
        denied = await compact.call("call_tool", {"name": "s__read", "arguments": {"path": "etc/a"}})
        assert denied.error.details == {"rule": "s__*(path=/etc/**)"}
        assert "s__*(path=/etc/**)" in denied.text
        assert "s__read" in names(registry)
        assert await registry.check("s__write", {"path": "etc/a"}) is None
        assert (await registry.call("s__delete", {"path": "tmp/a"})).decision == "allowed"
        assert (await registry.call("s__delete", {"path": "var/a"})).decision == "approval_required"
        careful = registry.view(profile="careful")
        assert 'rule "server:s(owner=acme)"' in (await careful.check("s__write", {"path": "a"})).reason
        assert 'rule "*__read"' in (await careful.check("s__read", {"path": "a"})).reason


async def test_an_approved_digest_does_not_lift_a_deny_rule(registry):
    request = await registry.check("t", {"path": "a"})
    denying = registry.view(policy=Policy(deny="t(path=a)"))
    assert (await denying.call("t", {"path": "a"}, approved=request.digest)).decision == "denied"


def test_a_glob_of_many_wildcards_does_not_backtrack(registry):
    glob = "**a" * 20 + "b"
    assert decision(registry.view(policy=Policy("full", deny=f"t(x={glob})")), {"x": "a" * 500_000}) == "allowed"


def spelling(rng):
    segments = rng.choices(["app", "src", "secrets", "key", "..", "..", ".", "", "src.bak"], k=rng.randint(1, 5))
    return rng.choice(["/", "//", "/app/", "/app/src/", "/app/secrets/"]) + "/".join(segments)


def resolved(path):
    return "/" + posixpath.normpath(path).lstrip("/")


@pytest.mark.parametrize("seed", range(3))
def test_no_spelling_of_a_path_outside_an_approved_folder_is_approved(registry, seed):
    rng = random.Random(seed)
    view = registry.view(policy=Policy(auto_approve="t(path=/app/src/**)"))
    approved = [path for path in (spelling(rng) for _ in range(500)) if decision(view, {"path": path}) == "allowed"]
    assert len(approved) > 20
    assert [path for path in approved if not resolved(path).startswith("/app/src/")] == []


@pytest.mark.parametrize("seed", range(3))
def test_no_spelling_of_a_denied_path_runs(registry, seed):
    rng = random.Random(seed)
    view = registry.view(policy=Policy("full", deny="t(path=/app/secrets/**)"))
    denied = [path for path in (spelling(rng) for _ in range(500)) if f"{resolved(path)}/".startswith("/app/secrets/")]
    assert len(denied) > 20
    for path in denied:
        relative = posixpath.relpath(resolved(path), rng.choice(["/", "/app", "/app/src", "/tmp/a"]))
        for each in (path, path.upper(), path.replace("/", "\\"), relative, f"./{relative}"):
            assert decision(view, {"path": each}) == "denied", each


@pytest.mark.parametrize("seed", range(5))
def test_adding_a_layer_of_rules_never_permits_more(registry, seed):
    rng = random.Random(seed)
    globs = ["/app/**", "/app/src/*", "**/key", "/app/*/secrets/**", "**"]
    calls = [{"path": spelling(rng), "force": rng.random() < 0.5} for _ in range(25)]

    def rules(most):
        return [f"t(path={rng.choice(globs)}{rng.choice(['', ', force=true'])})" for _ in range(rng.randint(0, most))]

    def permitted(view):
        return {index for index, call in enumerate(calls) if decision(view, call) == "allowed"}

    compared = 0
    for _ in range(8):
        view = registry.view(policy=Policy(rng.choice(["ask", "full"]), auto_approve=rules(3)), context=Context())
        for _ in range(3):
            before = permitted(view)
            layer = Policy(rng.choice([None, "ask", "full"]), deny=rules(1), ask=rules(1), auto_approve=rules(3))
            view = view.view(policy=layer)
            assert permitted(view) <= before
            compared += len(before)
    assert compared > 20
