"""A Redis server on loopback, for one test."""

import contextlib
import math
import socket
import subprocess
import threading
import time


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(self, folder, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", folder, "--save", ""]
        self.command = ["redis-server", *place, *options]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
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


class Relay:
    """Stands between Cairn and a server, and can break off in the middle of a transfer."""

    def __init__(self, server):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self.listener.getsockname()[1]}"
        self.server, self.links = server, []
        self.mend()
        threading.Thread(target=self._accept, daemon=True).start()

    def break_after(self, size, stalls):
        self.left, self.stalls = size, stalls

    def mend(self):
        self.break_after(math.inf, stalls=False)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self.server.port))
                self.links += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.left -= len(data)
                if self.left < 0 and self.stalls:
                    return
                if self.left < 0:
                    break
                target.sendall(data)
        for link in (source, target):
            _hang_up(link)

    def close(self):
        for link in (self.listener, *self.links):
            _hang_up(link)


def _hang_up(link):
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
    link.close()
