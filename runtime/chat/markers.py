"""The markers of reasoning and tool calls, over all chat formats."""

from enfilade.runtime.chat.deepseek.markers import DSML, RESULT, RESULT_END

THINK, THINK_END = "<think>", "</think>"
TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

ANSWER_TOKENS = (DSML, THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, PYTHON_TAG)
"""An answer cannot be parsed without these, so `keep_markers` keeps them even where a tokenizer calls them special."""
CONTROL_TOKENS = (*ANSWER_TOKENS, RESULT, RESULT_END, "<tool_response>", "</tool_response>")
"""Where a tokenizer has these, they are control tokens even if it does not call them special."""
