"""SeaweedFS for S3 and an emulator for GCS, each behind a proxy that can cut connections."""

import contextlib
import os
import re
import shutil
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time

from tests.isolated import ROOT, require_isolation

BUCKET = "models"
_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /")
_DENIED = b"HTTP/1.1 401 Unauthorized\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
_DENIAL = b'{"error": {"code": 401, "message": "Anonymous caller does not have access."}}'


def weed():
    return shutil.which("weed", path=f"{ROOT}/.venv/seaweedfs/bin:{os.environ['PATH']}")


class Proxy(socketserver.ThreadingTCPServer):
    """With `cut_every`, it resets a connection each time that so many bytes have passed in one direction."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port = port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.reset()

    def reset(self):
        self.cut_every = None
        self.denies = False
        self.requests = []
        self.passed = {"up": 0, "down": 0}
        self.cuts = {"up": 0, "down": 0}


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as far:
            for each in (far, self.request):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            threading.Thread(target=self.relay, args=(self.request, far, "up"), daemon=True).start()
            self.relay(far, self.request, "down")

    def relay(self, source, target, way):
        proxy = self.server
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if way == "up" and _REQUEST.match(data):
                    proxy.requests.append(data.partition(b"\r\n\r\n")[0].decode("latin-1"))
                    if proxy.denies:
                        source.sendall(_DENIED % len(_DENIAL) + (b"" if data[:4] == b"HEAD" else _DENIAL))
                        break
                before = proxy.passed[way]
                proxy.passed[way] += len(data)
                if (every := proxy.cut_every) and before // every != (before + len(data)) // every:
                    proxy.cuts[way] += 1
                    self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    break
                target.sendall(data)
        for each in (source, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _serving(command, port, folder):
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process,
        Proxy(port) as proxy,
    ):
        try:
            deadline = time.monotonic() + 90
            while not _listens(port):
                assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.1)
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            yield proxy
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextlib.contextmanager
def s3(folder):
    """Gives the proxy, whose `client` goes to the server directly. The ports are free in a new namespace."""
    require_isolation()
    import s3fs

    os.environ.update(
        AWS_ACCESS_KEY_ID="tester", AWS_SECRET_ACCESS_KEY="secret", AWS_DEFAULT_REGION="us-east-1"
    )
    flags = ["-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-master.telemetry=false"]
    flags += ["-master.volumeSizeLimitMB=2000", "-volume.max=30", f"-s3.localSocket={folder}/s3"]
    with _serving([weed(), "server", *flags, f"-filer.localSocket={folder}/filer"], 8333, folder) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        proxy.client = s3fs.S3FileSystem(endpoint_url="http://127.0.0.1:8333", use_listings_cache=False)
        proxy.client.mkdir(BUCKET)
        proxy.root = f"s3://{BUCKET}"
        yield proxy


@contextlib.contextmanager
def gcs(folder):
    require_isolation()
    from gcsfs.core import GCSFileSystem

    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1", "--port=9023"]
    with _serving([*command, "--in-memory", "--quiet", f"--default-bucket={BUCKET}"], 9023, folder) as proxy:
        os.environ["STORAGE_EMULATOR_HOST"] = proxy.url
        direct = "http://127.0.0.1:9023"
        proxy.client = GCSFileSystem(token="anon", endpoint_url=direct, use_listings_cache=False)
        proxy.root = f"gs://{BUCKET}"
        yield proxy
