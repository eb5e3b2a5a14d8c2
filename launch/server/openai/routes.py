"""The door to this package: what each route makes of a body. They tokenise, so call them off an event loop."""

from collections.abc import Sequence
from typing import Any

from enfilade.launch.server.openai.body import Body, check
from enfilade.launch.server.openai.chat import Chat, open_turn
from enfilade.launch.server.openai.completions import Completions
from enfilade.launch.server.openai.exchange import Exchange
from enfilade.launch.server.openai.sampling import refuse_unsupported
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.driver.engine import Engine

COMPLETIONS, CHAT = URLS = "/v1/completions", "/v1/chat/completions"


def open_exchange(
    url: str, body: Any, engine: Engine, *, names: Sequence[str] = (), settings: ChatSettings | None = None
) -> Exchange:
    """The requests that a body means, or an `InvalidRequest`. With no `names`, it may name any model.

    Submit the exchange's `requests`, and give their outputs to its `response`. `errors.error_response` words an error.
    """
    check.choice("url", url, URLS)
    refuse_unsupported(given := Body(body, engine, names))
    return Chat(given, settings) if url == CHAT else Completions(given)


def tokenize(body: Body, settings: ChatSettings | None) -> dict[str, Any]:
    refuse_unsupported(body)
    if "messages" in body:
        _, ids = open_turn(body, settings, params=None)
    elif isinstance(prompt := body.needed("prompt"), str):
        ids = body.encode(prompt, params=None)
    else:
        check.refuse("prompt", "a string", prompt)
    names = body.tokenizer.hf.convert_ids_to_tokens(ids) if body.switch("return_token_strs") else None
    return {"count": len(ids), "max_model_len": body.engine.capacity.max_model_len, "tokens": ids, "token_strs": names}


def detokenize(body: Body) -> dict[str, Any]:
    body.check_size("tokens", body.needed("tokens"))
    return {"prompt": body.tokenizer.decode(check.ids("tokens", body["tokens"], body.engine.config.model.vocab_size))}
