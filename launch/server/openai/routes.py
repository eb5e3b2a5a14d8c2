"""The entry points of this package: what each route makes of a body. They tokenise, so call them off an event loop."""

from collections.abc import Sequence
from typing import Any

from enfilade.launch.server.openai.body import check, fields_of, read_body
from enfilade.launch.server.openai.chat import Chat, open_turn
from enfilade.launch.server.openai.completions import Completions
from enfilade.launch.server.openai.exchange import Exchange
from enfilade.launch.server.openai.protocol import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeChatBody,
    TokenizeTextBody,
)
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.replicas.client import EngineClient

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
URLS = (COMPLETIONS, CHAT)


def open_exchange(
    url: str, value: Any, engine: EngineClient, *, names: Sequence[str] = (), settings: ChatSettings | None = None
) -> Exchange:
    """The requests that a body's parsed JSON means, or an `InvalidRequest`. With no `names`, it may name any model.

    Submit the exchange's `requests`, and give their outputs to its `response`. `errors.error_response` words an error.
    """
    check.choice("url", url, URLS)
    served = ServedModel(engine, names)
    if url == CHAT:
        return Chat(read_body(ChatBody, value, names), served, settings)
    return Completions(read_body(CompletionBody, value, names), served)


def tokenize(value: Any, served: ServedModel, settings: ChatSettings | None) -> dict[str, Any]:
    body: TokenizeChatBody | TokenizeTextBody
    if "messages" in fields_of("the body", value):
        body = read_body(TokenizeChatBody, value, served.names)
        _, ids = open_turn(body, served, settings, params=None)
    else:
        body = read_body(TokenizeTextBody, value, served.names)
        ids = served.encode(body.prompt, body.add_special_tokens, params=None)
    token_strs = served.tokenizer.hf.convert_ids_to_tokens(ids) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": served.max_model_len, "tokens": ids, "token_strs": token_strs}


def detokenize(value: Any, served: ServedModel) -> dict[str, Any]:
    body = read_body(DetokenizeBody, value, served.names)
    served.check_size("tokens", body.tokens)
    ids = check.ids("tokens", body.tokens, served.engine.config.model.vocab_size)
    return {"prompt": served.tokenizer.decode(ids)}
