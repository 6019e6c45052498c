"""A shuffle client that discards the bytes, to time the server alone."""

import base64
import hmac
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .plan import MIB, CompareError

# This many map ids fit well within the server's limit of 4096 bytes for a request line.
MAPS_AT_ONCE = 80


def discard_s(job: Path, hosts: list[str]) -> float:
    """Fetch every map, over one connection at a time to each host, and return the seconds."""
    spec = json.loads((job / "job.json").read_text())
    secret = (job / "secret").read_bytes()

    def drain(turn: int) -> None:
        maps = spec["maps"][turn :: len(hosts)]
        buffer = bytearray(MIB // 2)
        for at in range(0, len(maps), MAPS_AT_ONCE):
            ids = ",".join(maps[at : at + MAPS_AT_ONCE])
            target = f"/mapOutput?job={spec['job_id']}&reduce=0&map={ids}"
            _get(hosts[turn], target, secret, buffer)

    start = time.perf_counter()
    with ThreadPoolExecutor(len(hosts)) as pool:
        list(pool.map(drain, range(len(hosts))))
    return time.perf_counter() - start


def _get(host: str, target: str, secret: bytes, buffer: bytearray) -> None:
    address, port = host.split(":")
    signature = base64.b64encode(hmac.digest(secret, f"{port}{target}".encode(), "sha1")).decode()
    request = f"GET {target} HTTP/1.1\r\nname: mapreduce\r\nversion: 1.0.0\r\nUrlHash: {signature}"
    with socket.create_connection((address, int(port))) as connection:
        # Waking only for a full buffer, or at the close, doubles the throughput on loopback.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(buffer))
        connection.sendall(f"{request}\r\n\r\n".encode())
        received = connection.recv_into(buffer)
        head = bytes(buffer[: min(received, 4096)]).partition(b"\r\n\r\n")[0]
        while count := connection.recv_into(buffer):
            received += count
    whole = f"content-length: {received - len(head) - 4}".encode()
    if not head.startswith(b"HTTP/1.1 200") or whole not in head.lower().split(b"\r\n"):
        raise CompareError(f"{host} sent {received} bytes, not a whole reply: {head!r}")
