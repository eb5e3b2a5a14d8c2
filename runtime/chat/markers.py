"""The markers of reasoning and tool calls, over all chat formats."""

from enfilade.runtime.chat.deepseek.markers import DSML, RESULT, RESULT_END
from enfilade.runtime.chat.harmony.markers import TOKENS as HARMONY_TOKENS

THINK, THINK_END = "<think>", "</think>"
TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

GEMMA_CHANNEL, GEMMA_CHANNEL_END = "<|channel>", "<channel|>"
GEMMA_CALL, GEMMA_CALL_END = "<|tool_call>", "<tool_call|>"
GEMMA_QUOTE = '<|"|>'

GLM_KEY, GLM_KEY_END = "<arg_key>", "</arg_key>"
GLM_VALUE, GLM_VALUE_END = "<arg_value>", "</arg_value>"

MINIMAX_CALLS, MINIMAX_CALLS_END = "<minimax:tool_call>", "</minimax:tool_call>"

MISTRAL_THINK, MISTRAL_THINK_END = "[THINK]", "[/THINK]"
MISTRAL_CALLS, MISTRAL_CALL_ID, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

ANSWER_TOKENS = (
    *(DSML, THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, PYTHON_TAG),
    *(GEMMA_CHANNEL, GEMMA_CHANNEL_END, GEMMA_CALL, GEMMA_CALL_END, GEMMA_QUOTE),
    *(GLM_KEY, GLM_KEY_END, GLM_VALUE, GLM_VALUE_END),
    *(MINIMAX_CALLS, MINIMAX_CALLS_END),
    *(MISTRAL_THINK, MISTRAL_THINK_END, MISTRAL_CALLS, MISTRAL_CALL_ID, MISTRAL_ARGUMENTS),
)
"""An answer cannot be parsed without these, so `keep_markers` keeps them even where a tokenizer calls them special."""
RESULT_REQUESTS = ("<|tool_response>", "<|observation|>")
"""Gemma 4 and GLM write no end of the turn after their calls. They write the token that opens the results."""
CONTROL_TOKENS = (
    *ANSWER_TOKENS,
    *RESULT_REQUESTS,
    *HARMONY_TOKENS,
    RESULT,
    RESULT_END,
    "<tool_response>",
    "</tool_response>",
)
"""Where a tokenizer has these, they are control tokens even if it does not call them special."""
