"""Fits a reasoning effort to a template that refuses some of them. Agents send one whatever the model."""

import re

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_ACCEPTED = re.compile(r"effort\w* not in [(\[]([^)\]]*)")
"""How a template checks it, as Qwen3.8's does: `if reasoning_effort not in ('xhigh', 'medium', 'low')`."""


def fit_effort(effort: str, template: str) -> str:
    """The lowest level that the template accepts from `effort` up, or else its highest."""
    check = _ACCEPTED.search(template)
    if not check or effort not in _LEVELS:
        return effort
    named = re.findall(r"\w+", check[1])
    accepted = [level for level in _LEVELS if level in named]
    if not accepted or re.search(rf"""effort\w* == ['"]{effort}['"]""", template):  # It may translate this one itself.
        return effort
    return next((level for level in _LEVELS[_LEVELS.index(effort) :] if level in accepted), accepted[-1])


def switches_by_effort(template: str) -> bool:
    """Whether the effort `none` is the template's only way to turn reasoning off, as in Mistral's newer ones."""
    check = _ACCEPTED.search(template)
    return check is not None and "none" in re.findall(r"\w+", check[1]) and "enable_thinking" not in template
