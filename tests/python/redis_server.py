"""A Redis server on loopback, for one test."""

import socket
import subprocess
import time


class Server:
    def __init__(self, folder, *options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", folder, "--save", ""]
        self.process = subprocess.Popen(
            ["redis-server", *place, *options], stdout=subprocess.DEVNULL
        )
        for _ in range(1000):
            try:
                socket.create_connection(("127.0.0.1", self.port)).close()
                return
            except ConnectionRefusedError:
                time.sleep(0.01)
        self.stop()
        raise TimeoutError("redis-server did not start")

    def ask(self, *words):
        command = ["redis-cli", "-h", "127.0.0.1", "-p", str(self.port), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    def keys(self):
        return self.ask("KEYS", "*")

    def stop(self):
        self.process.kill()
        self.process.wait()
