"""uvicorn's side of one connection, with the bounds that it lacks. They apply before any key is checked."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from enfilade.launch.server.limits import MAX_HEADER_BYTES, SILENCE

_STOP_GRACE = 0.5


class Connection(HttpToolsProtocol):
    """Headers must be short and come soon, and a reader that has stalled does not hold up the server's end."""

    _header_bytes = 0
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._got_headers()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Count the bytes since the last complete headers or part of a body. The limit then covers trailers too."""
        self._header_bytes += len(data)
        super().data_received(b"")  # With no data, uvicorn only stops its keep-alive timer.
        try:
            self._parse(memoryview(data))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.send_400_response("Invalid HTTP request received.")
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {MAX_HEADER_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_headers()

    def on_headers_complete(self) -> None:
        self._got_headers()
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(_STOP_GRACE, self.transport.abort)

    def _parse(self, data: memoryview) -> None:
        """Java's client offers HTTP/2 in `Upgrade`, at which httptools skips the body. So parse again without that."""
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                data = data[offer.args[0] :]
            start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            headers = [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.feed_data(b"\r\n".join([start, *headers, b"", b""]))

    def _expect_headers(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(SILENCE, self.transport.abort)

    def _got_headers(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None
        self._header_bytes = 0
