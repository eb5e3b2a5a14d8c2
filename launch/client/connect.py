"""Finds the server that `launch status` or `launch chat` means, and the protocol that it speaks."""

from typing import Any

from enfilade.launch.client.client import Client, Unavailable
from enfilade.launch.client.http_client import HttpClient

USUAL_GRPC = "127.0.0.1:50051"
USUAL_HTTP = "127.0.0.1:8000"


def connect(address: str | None, **access: Any) -> Client | HttpClient:
    """A scheme names the protocol. With none gRPC is tried first, and with no address, each one's usual port."""
    if address is not None and address.startswith(("http://", "https://")):
        return HttpClient(address, **access)
    client = Client(USUAL_GRPC if address is None else address, **access)
    if address is not None and "://" in address:
        return client
    try:
        client.status()
    except Unavailable as error:
        client.close()
        http = HttpClient(f"http://{address or USUAL_HTTP}", **access)
        if http.is_listening():
            return http
        if address is None:
            raise Unavailable(f"no server answers HTTP on {USUAL_HTTP}, and for gRPC, {error}") from None
        raise
    except BaseException:
        client.close()
        raise
    return client
