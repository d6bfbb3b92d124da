"""moto's S3 server, on 127.0.0.1 alone."""

import contextlib
import secrets
import socket
import subprocess
import sys
import threading
import time
import urllib.request

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"


class S3Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while True:
            with socket.socket() as client:
                if not client.connect_ex(("127.0.0.1", port)):
                    return
            assert self.process.poll() is None
            time.sleep(0.05)

    def send_request(self, method, path, data=None):
        headers = {"Content-Type": "text/plain"}
        request = urllib.request.Request(f"{self.endpoint}/{path}", data, headers, method=method)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    def create_bucket(self, monkeypatch):
        """Point the environment at this server, and return the URL of a new bucket."""
        environment = {
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        self.send_request("PUT", name := f"bucket-{secrets.token_hex(4)}")
        return f"s3://{name}"

    def set_access(self, is_allowed):
        """moto checks credentials, which fails, after this number of further requests."""
        self.send_request("POST", "moto-api/reset-auth", b"inf" if is_allowed else b"0")

    def close(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def forward_connections(endpoint):
    """Yield another endpoint for a server. It closes at exit, and the server keeps its data."""
    listener = socket.create_server(("127.0.0.1", 0))
    sockets = [listener]

    def copy_bytes(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def accept_connections():
        with contextlib.suppress(OSError):
            while True:
                client = listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2])))
                sockets.extend([client, server])
                for pair in (client, server), (server, client):
                    threading.Thread(target=copy_bytes, args=pair, daemon=True).start()

    (thread := threading.Thread(target=accept_connections, daemon=True)).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()
        for connection in sockets:
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
