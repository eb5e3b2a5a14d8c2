"""A server whose model says what a test tells it to, in pieces of random sizes. All else is real."""

import json
import random
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest.mock import patch

import anthropic
import openai

from enfilade import Output
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.driver.requests import check_types, make_seqs
from tests.launch.web import attached, begin

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
HELLO = [{"role": "user", "content": "hello"}]
PLAIN = {RESPONSES: {"input": "hello"}, MESSAGES: {"messages": HELLO, "max_tokens": 500}, COUNT: {"messages": HELLO}}


def xml_call(name, **arguments):
    """A call as Qwen3.5 writes it."""
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def thought(reasoning, rest):
    """An answer to a prompt that has opened the reasoning."""
    return f"{reasoning}\n</think>\n\n{rest}"


class Script:
    """Stands in for an engine's `submit`. It checks requests as the engine does, and keeps them."""

    def __init__(self, engine):
        self.engine = engine
        self.answers = deque()
        self.requests = []
        self._random = random.Random(0)

    def say(self, text, finish="stop", **last_fields):
        """Queue an answer. `text` may also be a function, which is given the request and its sink."""
        self.answers.append((text, finish, last_fields))

    def clear(self):
        self.answers.clear()
        self.requests.clear()

    @property
    def prompts(self):
        return [self.engine.tokenizer.decode(request.prompt) for request in self.requests]

    def submit(self, requests, sink):
        engine = self.engine
        for request in requests:
            unranked = replace(request, priority=0)  # As if the engine's policy took priorities.
            check_types(unranked)
            make_seqs(unranked, engine.config, engine.capacity.max_model_len, engine.tokenizer)
            self.requests.append(request)
            text, finish, last_fields = self.answers.popleft() if self.answers else ("ok", "stop", {})
            if callable(text):
                text(request, sink)
                continue
            head = request.request_id, 0, len(request.prompt)
            ids = engine.tokenizer.encode(text, False)
            while ids:
                size = self._random.randint(1, 12)
                sink(Output(*head, token_ids=ids[:size], text=engine.tokenizer.decode(ids[:size])))
                ids = ids[size:]
            sink(Output(*head, finish_reason=finish, **last_fields))


@contextmanager
def scripted(engine, tokenizer_folder, **settings):
    """A server of the engine with another tokenizer. Its `script` gives the answers, in ASCII and markers."""
    script = Script(engine)
    replaced = patch.multiple(engine, submit=script.submit, tokenizer=Tokenizer(tokenizer_folder))
    with replaced, attached(engine, **settings) as server:
        server.script = script
        yield server


def strict_openai(url, key="none", asynchronous=False):
    kind = openai.AsyncOpenAI if asynchronous else openai.OpenAI
    http = (openai.DefaultAsyncHttpxClient if asynchronous else openai.DefaultHttpxClient)(trust_env=False)
    return kind(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http, _strict_response_validation=True)


def strict_anthropic(url, key="none"):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=url, api_key=key, max_retries=0, http_client=http, _strict_response_validation=True
    )


def send(server, url, body, headers=None, method=None):
    """The status, and the JSON or the named events of the response."""
    with closing(begin(server.address, url, body, headers, method)) as connection:
        response = connection.getresponse()
        data = response.read().decode("ascii")
    if not data.startswith("event: "):
        return response.status, json.loads(data)
    *blocks, rest = data.split("\n\n")
    events = [json.loads(block.partition("\ndata: ")[2]) for block in blocks]
    assert not rest and [block.partition("\n")[0] for block in blocks] == [f"event: {each['type']}" for each in events]
    return response.status, events
