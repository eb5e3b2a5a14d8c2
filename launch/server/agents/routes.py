"""What each route makes of a body's parsed JSON. They tokenise, so call them off an event loop."""

from typing import Any

from enfilade.launch.server.agents.anthropic.exchange import MessageExchange
from enfilade.launch.server.agents.anthropic.request import CountBody, MessagesBody, chat_fields
from enfilade.launch.server.agents.exchange import TurnExchange, read_chat
from enfilade.launch.server.agents.responses.exchange import ResponseExchange
from enfilade.launch.server.agents.responses.request import ResponsesBody
from enfilade.launch.server.openai.body import read_body
from enfilade.launch.server.openai.chat import open_turn
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.runtime.chat.settings import ChatSettings

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
AGENT_URLS = (RESPONSES, MESSAGES, COUNT_TOKENS)


def open_agent_exchange(url: str, value: Any, served: ServedModel, settings: ChatSettings | None) -> TurnExchange:
    if url == RESPONSES:
        return ResponseExchange(read_body(ResponsesBody, value, served.names), value, served, settings)
    return MessageExchange(read_body(MessagesBody, value, served.names), value, served, settings)


def count_tokens(value: Any, served: ServedModel, settings: ChatSettings | None) -> dict[str, int]:
    """The length of the prompt that `/v1/messages` would make, even if that passes the context."""
    body = read_body(CountBody, value, served.names)
    _, ids = open_turn(read_chat(value, chat_fields(body)), served, settings, params=None)
    return {"input_tokens": len(ids)}
