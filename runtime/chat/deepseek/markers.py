"""DeepSeek-V4's own markers. Their bars are U+FF5C, and the gaps between their words U+2581."""

BOS = "<\uff5cbegin\u2581of\u2581sentence\uff5c>"
EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"
USER = "<\uff5cUser\uff5c>"
ASSISTANT = "<\uff5cAssistant\uff5c>"
REMINDER = "<\uff5clatest_reminder\uff5c>"
TURNS = (BOS, EOS, USER, ASSISTANT, REMINDER)
"""The markers that open or end a turn."""

RESULT, RESULT_END = "<tool_result>", "</tool_result>"

DSML = "\uff5cDSML\uff5c"
CALLS, CALLS_END = f"<{DSML}tool_calls>", f"</{DSML}tool_calls>"
CALL, CALL_END = f"<{DSML}invoke", f"</{DSML}invoke>"
PARAMETER, PARAMETER_END = f"<{DSML}parameter", f"</{DSML}parameter>"
