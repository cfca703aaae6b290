"""A sandbox whose `network` is a list. Every server is on loopback, and only the test resolves names."""

import json
import os
import shlex
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from scripts.registries import Index
from skillrack import Completed, Policy, Registry, Sandbox
from support import codes, echo_entry, eventually, node_tool, system_tool, write_certificate

NAMES = ("api.test", "other.test", "a.b.wild.test", "wild.test", "notwild.test")


@pytest.fixture(autouse=True)
def resolved(monkeypatch):
    """The names that were looked up. Those in NAMES lead to loopback, and no other is found."""
    system_tool("bwrap")
    looked_up = []
    real = socket.getaddrinfo

    def getaddrinfo(name, *args, **options):
        looked_up.append(name)
        if name not in (*NAMES, "127.0.0.1"):
            raise socket.gaierror
        return real("127.0.0.1", *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return looked_up


@pytest.fixture
def executor(executor):
    if executor == "sandbox-runtime":
        system_tool("socat")
    return executor


@contextmanager
def serve(folder, pem=None):
    class Handler(SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_request(self, *args):
            server.requests.append((self.path, dict(self.headers)))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.requests, server.port = [], server.server_port
        if pem:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/page").write_text("hello\n")
    return tmp_path / "site"


@pytest.fixture
def server(site):
    with serve(site) as server:
        yield server


@pytest.fixture
def run(tmp_path):
    async def run(network, line, **options):
        system_tool("curl")
        return await Sandbox(tmp_path / "work", network, **options).run(["bash", "-c", line])

    return run


async def test_ordinary_clients_reach_a_listed_name_over_tls(run, site, tmp_path, executor):
    node_tool("srt", min_version=22)
    pem = write_certificate(tmp_path, "DNS:api.test")
    commit = "git -c user.name=a -c user.email=a@example.com commit -qm first"
    subprocess.run(f"git init -q; git add .; {commit}; git update-server-info", shell=True, cwd=site, check=True)
    node = os.path.realpath(system_tool("node"))
    env = dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"), pem)
    with serve(site, pem) as server:
        url = f"https://api.test:{server.port}"
        lines = [
            f"curl -sS {url}/page",
            f"python -c \"import requests; print(requests.get('{url}/page').text, end='')\"",
            f"{node} -e \"fetch('{url}/page').then(r => r.text()).then(t => process.stdout.write(t))\"",
            f"git clone -q {url}/.git copy && cat copy/page",
        ]
        network = [f"API.test.:{server.port}", f"127.0.0.1:{server.port}"]
        done = await run(network, "; ".join(lines), env=env, readable=[pem, Path(node).parents[1]])
    assert done.stdout == "hello\n" * 4, done.stderr


async def test_npm_installs_from_a_listed_registry(run):
    node = Path(os.path.realpath(system_tool("node")))
    with closing(Index()) as index:
        network = [index.url.removeprefix("http://")]
        index.url = index.url.replace("127.0.0.1", "api.test")
        index.npm("lib")
        line = f"PATH={node.parent}:$PATH; npm install --silent --no-audit --registry {index.url} lib"
        network.append(index.url.removeprefix("http://"))
        done = await run(network, f"{line}; node -p 'require(\"lib\")'", readable=[node.parents[1]])
    assert done.stdout == "lib\n", done.stderr


async def test_a_name_that_is_not_listed_is_refused_by_name_and_never_resolved(run, server, resolved, executor):
    port = server.port
    urls = [f"http://other.test:{port}/", f"https://other.test:{port}/", "http://api.test:1/"]
    done = await run([f"api.test:{port}", f"127.0.0.1:{port}"], f"curl -s {' '.join(urls)}")
    refusal = 'The sandbox refused a connection to %s: it is not listed in the sandbox\'s option "network".\n'
    assert done.stdout == done.stderr == refusal % f"other.test:{port}" + refusal % "api.test:1"
    assert server.requests == []
    assert set(resolved) <= {"127.0.0.1"}


async def test_a_name_does_not_lead_to_a_private_address_that_is_not_listed(run, server):
    done = await run([f"api.test:{server.port}", "127.0.0.1:1"], f"curl -s http://api.test:{server.port}/page")
    assert "its address is private" in done.stderr
    assert server.requests == []


async def test_a_wildcard_covers_the_names_below_it_only(run, server):
    urls = [f"http://{name}:{server.port}/page" for name in ("a.b.wild.test", "wild.test", "notwild.test")]
    await run([f"*.wild.test:{server.port}", f"localhost:{server.port}"], f"curl -s {' '.join(urls)}")
    assert [headers["Host"] for _, headers in server.requests] == [f"a.b.wild.test:{server.port}"]


async def test_only_the_listed_loopback_port_is_the_hosts(run, server, site, executor):
    with serve(site) as other, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", server.port))
        udp.setblocking(False)
        lines = [f"curl -sf http://{name}:{server.port}/page" for name in ("localhost", "127.0.0.1")]
        lines += [f"curl -sf --noproxy '{names}' http://127.0.0.1:{other.port}/page" for names in ("", "*")]
        done = await run([f"localhost:{server.port}"], f"echo > /dev/udp/127.0.0.1/{server.port}; {'; '.join(lines)}")
        with pytest.raises(BlockingIOError):
            udp.recv(1)
    assert done.stdout == "hello\n" * 2
    assert other.requests == []


async def test_a_listed_loopback_port_takes_any_protocol_and_the_others_are_the_sandboxs_own(run, server, site):
    with serve(site) as other:
        source = f"""import socket
own = socket.create_server(("127.0.0.1", {other.port}))
socket.create_connection(("localhost", {other.port})).sendall(b"own")
print(own.accept()[0].recv(3).decode())
with socket.create_connection(("127.0.0.1", {server.port})) as listed:
    listed.sendall(b"GET /page HTTP/1.0\\r\\n\\r\\n")
    listed.shutdown(socket.SHUT_WR)
    print(listed.makefile().read().split()[-1])"""
        done = await run([f"127.0.0.1:{server.port}"], shlex.join(["python", "-c", source]))
    assert done.stdout == "own\nhello\n", done.stderr


async def test_a_plain_request_keeps_its_body_and_names_the_listed_server(run, server):
    url = f"http://api.test:{server.port}/a%20b?c=d"
    line = f"seq 400000 > sent; curl -s --data-binary @sent -H 'Host: other.test' '{url}' | cmp - sent"
    assert await run([f"api.test:{server.port}", f"localhost:{server.port}"], line) == Completed(0, "", "")
    path, headers = server.requests[-1]
    assert (path, headers["Host"]) == ("/a%20b?c=d", f"api.test:{server.port}")
    assert "Proxy-Connection" not in headers


@pytest.mark.parametrize(
    "request_line", [r"CONNECT other.test\0.wild.test:80 HTTP/1.1", "GET http://a.wild.test@other.test/ HTTP/1.1", "x"]
)
async def test_a_request_that_could_be_misread_is_refused(run, resolved, request_line):
    line = f"exec 3<> /dev/tcp/127.0.0.1/${{HTTP_PROXY##*:}}; printf '{request_line}\\r\\n\\r\\n' >&3; cat <&3"
    assert (await run(["*.wild.test"], line)).stdout.startswith("HTTP/1.1 400 ")
    assert resolved == []


async def test_the_proxy_and_its_connections_end_with_the_command(run, executor):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        await run([f"localhost:{port}"], f"curl -s -m 0.5 http://localhost:{port}/")
        await eventually(lambda: all(thread.name != "skillrack-proxy" for thread in threading.enumerate()))
        assert [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port] == []


async def test_a_sandboxed_server_reaches_only_its_list(server, site, tmp_path, executor):
    system_tool("curl")
    entry = echo_entry(sandbox={"workspace": str(tmp_path / "work"), "network": [f"localhost:{server.port}"]})
    (tmp_path / "work").mkdir()
    entry["sandbox"]["readable"] = entry["args"][1:]
    with serve(site) as other:
        fetch = f"curl -s --noproxy '' http://localhost:{server.port}/page http://localhost:{other.port}/page > seen"
        entry["cwd"] = str(tmp_path / "work")
        entry |= {"command": "sh", "args": ["-c", f"{fetch}; exec {shlex.join([sys.executable, *entry['args']])}"]}
        async with Registry(config={"servers": {"s": entry}}) as registry:
            assert not (await registry.call("s__read")).is_error, registry.diagnostics()
    assert (tmp_path / "work/seen").read_text().startswith("hello\nThe sandbox refused a connection to localhost:")


async def test_an_executor_gets_the_list_with_ports_and_not_the_network(tmp_path, monkeypatch):
    class Printer:
        async def run(self, job):
            return Completed(0, json.dumps([job.network, "HTTPS_PROXY" in job.env, *job.allowed_hosts]), "")

    monkeypatch.setenv("HTTPS_PROXY", "http://user:password@proxy.test")
    sandbox = Sandbox(tmp_path, ["Bücher.test", "*.a.test:443", "[0::1]:81"], shell=True, executor=Printer())
    hosts = ["xn--bcher-kva.test:80", "xn--bcher-kva.test:443", "*.a.test:443", "[::1]:81"]
    async with Registry(sandbox=sandbox, policy=Policy(tier="full")) as registry:
        assert json.loads((await registry.call("run_command", {"command": ":"})).text) == [False, False, *hosts]
        assert "*.a.test:443" in registry.get("run_command").description


def test_too_many_loopback_ports_are_an_error(tmp_path):
    ports = [f"localhost:{40_000 + number}" for number in range(251)]
    assert len(Sandbox(tmp_path, ports[1:]).network) == 250
    with pytest.raises(ValueError, match="limit of 250 loopback ports"):
        Sandbox(tmp_path, ports)


@pytest.mark.parametrize(
    "entry",
    [
        *("", "*", "*.*", "a.*.test", "*a.test", "https://a.test", "a.test/path", "a.test, b.test", "me:SECRET@a.test"),
        *("a.test:0", "a.test:65536", "8080", "*.0.0.1:80", "0.0.0.0:80", "localhost", "127.0.0.1", "[::1]", "[1]:80"),
    ],
)
async def test_an_entry_that_is_not_a_hostname_is_an_error(tmp_path, entry):
    with pytest.raises(ValueError, match=r"^network contains (?!.*SECRET)"):
        Sandbox(tmp_path, network=[entry])
    settings = {"workspace": str(tmp_path), "network": [entry]}
    async with Registry(config={"sandbox": settings, "servers": {"s": echo_entry(sandbox=settings)}}) as registry:
        assert "sandbox_invalid" in codes(registry)
        assert ["network contains" in each.message for each in registry.diagnostics()] == [True, True]
