"""An HTTP server in this process, with the `openai` client and a plain one."""

import http.client
import json
from contextlib import closing, contextmanager

import openai

from enfilade.launch.server.http.server import HttpServer

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 60_000, "ignore_eos": True}


@contextmanager
def attached(engine, name="tiny", **settings):
    """A new server of an engine that is already running."""
    with HttpServer(**settings) as server:
        server.attach(engine, name)
        yield server


def sdk(url, key="none", **settings):
    client = openai.DefaultHttpxClient(trust_env=False, **settings)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=client)


def begin(address, path, body=None, headers=None, method=None):
    """A connection on which a request has been sent. A body that is not a dict goes as it is."""
    connection = http.client.HTTPConnection(address, timeout=120)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
    return connection


def ask(*request, **settings):
    """The status, and the JSON or the events of the response."""
    with closing(begin(*request, **settings)) as connection:
        response = connection.getresponse()
        data = response.read()
    return response.status, events(data) if data.startswith(b"data: ") else json.loads(data or "null")


def events(data):
    *blocks, done, rest = data.decode("ascii").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "") and all(block.startswith("data: {") for block in blocks)
    return [json.loads(block[6:]) for block in blocks]
