import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx2

from support import REPO

EXAMPLES = REPO / "examples"


@contextmanager
def worker(database):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "backend:app",
            "--app-dir",
            EXAMPLES,
            "--fd",
            str(listener.fileno()),
        ]
        env = os.environ | {"DATABASE": str(database), "ALICE_TOKEN": "alice", "BOB_TOKEN": "bob"}
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]) as process:
            try:
                with httpx2.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as client:
                    yield client
            finally:
                process.terminate()


def test_a_destructive_call_is_approved_once_by_its_own_user_on_another_worker(tmp_path):
    alice, bob = ({"Authorization": f"Bearer {name}"} for name in ("alice", "bob"))

    def call(client, user, name, **arguments):
        return client.post("/calls", json={"name": name, "arguments": arguments}, headers=user)

    with worker(tmp_path / "db") as first, worker(tmp_path / "db") as second:
        assert first.get("/tools", headers={"Authorization": "Bearer nobody"}).status_code == 401
        assert first.get("/tools", headers=bob).json() == ["add_task", "list_tasks"]
        call(first, alice, "add_task", title="old")
        assert [call(second, user, "list_tasks").json()["text"] for user in (alice, bob)] == ['["old"]', "[]"]
        assert call(first, bob, "delete_task", title="old").json()["error"] == "not_found"
        waiting = call(first, alice, "delete_task", title="old")
        assert waiting.status_code == 202
        assert call(first, alice, "list_tasks").json()["text"] == '["old"]'
        path = f"/approvals/{waiting.json()['approval']}"
        assert second.post(path, headers=bob).status_code == 404
        assert second.post(path, headers=alice).json() == {"text": "Deleted.", "error": None}
        assert first.post(path, headers=alice).status_code == 404


def test_the_governed_server_hides_force_and_gives_a_typed_refusal_and_receipt():
    assert subprocess.check_output([sys.executable, EXAMPLES / "governed/host.py"], text=True).splitlines() == [
        "observe {'releases__status': []}",
        "govern {'releases__sign_off': ['release'], 'releases__status': []}",
        "execute {'releases__deploy': ['release'], 'releases__status': []}",
        "Refusal(reason='not_signed_off', release='1.4')",
        "Receipt(release='1.4', number=1, forced=False)",
    ]
