"""How each family marks its reasoning. The parser, the grammars and the thinking budget all work from this."""

from collections.abc import Collection
from dataclasses import dataclass

from enfilade.runtime.chat import markers


@dataclass(frozen=True)
class ReasoningTags:
    start: str
    end: str
    label: str = ""
    """Follows `start`, and is no part of the reasoning."""
    lead: str = ""
    """What the model writes first in an answer, before `start` or before its content."""
    gap: str = ""
    """What the template writes between `end` and the content."""
    padded: bool = True
    """Whether line breaks around the tags are markup. If not, the template writes the reasoning exactly as it is."""
    invitation: str = ""
    """A regex. If there is one, the model is expected to reason only where its prompt has a match."""

    @property
    def opening(self) -> str:
        return self.start + self.label


THINK_TAGS = ReasoningTags(markers.THINK, markers.THINK_END, gap="\n\n")
DEEPSEEK_V4_TAGS = ReasoningTags(markers.THINK, markers.THINK_END, padded=False)
GLM_45_TAGS = ReasoningTags(markers.THINK, markers.THINK_END, lead="\n", gap="\n")
GLM_47_TAGS = ReasoningTags(markers.THINK, markers.THINK_END)
GEMMA_TAGS = ReasoningTags(
    markers.GEMMA_CHANNEL, markers.GEMMA_CHANNEL_END, label="thought\n", invitation=r"<\|think\|>"
)
MISTRAL_TAGS = ReasoningTags(
    markers.MISTRAL_THINK,
    markers.MISTRAL_THINK_END,
    padded=False,
    invitation=r'\[THINK\]|\[MODEL_SETTINGS\]\{"reasoning_effort": "(?!none)',
)

REASONING_PARSERS = {
    "qwen3": THINK_TAGS,
    "deepseek_r1": THINK_TAGS,
    "deepseek_v3": THINK_TAGS,
    "deepseek_v4": DEEPSEEK_V4_TAGS,
    "gemma4": GEMMA_TAGS,
    "glm45": GLM_45_TAGS,
    "glm47": GLM_47_TAGS,
    "minimax_m2": THINK_TAGS,
    "minimax_m2_append_think": THINK_TAGS,
    "mistral": MISTRAL_TAGS,
}
"""By vLLM's names."""
_TEMPLATE_DECIDES = ("glm45", "glm47", "mistral")
"""Each of these names stands for all versions of its family. The first Magistral writes `<think>`."""


def choose_tags(parser: str | None, template: str, tokens: Collection[str]) -> ReasoningTags | None:
    """The tags of the named parser, or else those that the template or the tokenizer has."""
    detected = _detect(template, tokens)
    if parser is None or (detected and parser in _TEMPLATE_DECIDES):
        return detected
    return REASONING_PARSERS[parser]


def _detect(template: str, tokens: Collection[str]) -> ReasoningTags | None:
    if markers.GLM_KEY in template and markers.THINK_END in template:
        return GLM_47_TAGS if markers.GLM_KEY_END + markers.GLM_VALUE in template else GLM_45_TAGS
    known = (THINK_TAGS, GEMMA_TAGS, MISTRAL_TAGS)
    in_template = [tags for tags in known if tags.end in template]
    in_tokenizer = [tags for tags in known if tags.end in tokens]
    return next(iter(in_template or in_tokenizer), None)
