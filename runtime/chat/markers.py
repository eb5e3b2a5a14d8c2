"""The formats' own markers. DeepSeek's bars are U+FF5C, and the gaps between its words U+2581."""

BOS = "<\uff5cbegin\u2581of\u2581sentence\uff5c>"
EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"
USER = "<\uff5cUser\uff5c>"
ASSISTANT = "<\uff5cAssistant\uff5c>"
REMINDER = "<\uff5clatest_reminder\uff5c>"
THINK, THINK_END = "<think>", "</think>"
RESULT, RESULT_END = "<tool_result>", "</tool_result>"

DSML = "\uff5cDSML\uff5c"
CALLS, CALLS_END = f"<{DSML}tool_calls>", f"</{DSML}tool_calls>"
CALL, CALL_END = f"<{DSML}invoke", f"</{DSML}invoke>"
PARAMETER, PARAMETER_END = f"<{DSML}parameter", f"</{DSML}parameter>"

TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

ANSWER_TOKENS = (DSML, THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, PYTHON_TAG)
"""An answer cannot be parsed without these, so `keep_markers` keeps them even where a tokenizer calls them special."""
DEEPSEEK_TURNS = (BOS, EOS, USER, ASSISTANT, REMINDER)
CONTROL_TOKENS = (*ANSWER_TOKENS, RESULT, RESULT_END, "<tool_response>", "</tool_response>")
"""Where a tokenizer has these, they are control tokens even if it does not call them special."""
