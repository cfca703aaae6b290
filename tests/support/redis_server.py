"""A real Redis server on a loopback port."""

import socket
import subprocess

from support import eventually_sync, system_tool


class RedisServer:
    """It can be killed, and started again on the same port with the snapshot that it last saved."""

    def __init__(self, folder):
        self._folder = folder
        self._program = system_tool("redis-server")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self._folder, "--save", ""]
        self._process = subprocess.Popen([self._program, *options], stdout=subprocess.DEVNULL)
        eventually_sync(lambda: self.command("PING") == b"+PONG\r\n")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def command(self, line):
        try:
            with socket.create_connection(("127.0.0.1", self.port)) as connection:
                connection.sendall(f"{line}\r\n".encode())
                return connection.recv(1024)
        except OSError:
            return None
