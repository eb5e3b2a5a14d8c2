"""The tensors that ops share. Integers are int32 and reals float32, unless a field says otherwise."""

from typing import NamedTuple

from torch import Tensor

SPARE_ROW = 0
"""Padding sequences point at this row. It is always finished."""
SPARE_PAGE = 0
"""Padding tokens write to this page. Nothing reads it."""

# Why a row has stopped.
LIVE, STOPPED, AT_LIMIT, NOT_FINITE = range(4)

# A mark says what a token id means to a row: two flags, and above them how often the row has generated it.
IN_PROMPT, IS_STOP, GENERATED = 1, 2, 4

# The columns of a commit: one line for each sampled sequence, saying what a round did to its row.
# LENGTH is absolute, so applying a line twice is harmless. VERIFIED and NUM_DRAFTS count this round's drafts and the
# next one's. With K = `Rows.drafts.shape[1]`, the header is followed by K + 1 new tokens (COUNT of them are real)
# and K next drafts.
ROW, GENERATION, LENGTH, FINISH, COUNT, VERIFIED, NUM_DRAFTS, HEADER = range(8)


def commit_width(max_drafts: int) -> int:
    """The number of columns in a commit."""
    return HEADER + 2 * max_drafts + 1


class Rows(NamedTuple):
    """What every rank knows of each request. Fields are contiguous and indexed by row."""

    tokens: Tensor
    """[rows, max length]: the committed tokens, then the row's script, if it has one."""
    page_table: Tensor
    """[rows, max pages]"""
    drafts: Tensor
    """[rows, K]: proposals for the positions from `length` on. K is at least 1, even with no drafter."""
    length: Tensor
    """Committed tokens. The last of them is the anchor, which has no KV yet."""
    limit: Tensor
    """The length at which the row finishes."""
    script_end: Tensor
    """`tokens[length:script_end]` is a continuation that the caller supplied."""
    num_drafts: Tensor
    finish: Tensor
    generation: Tensor
    """Changes with each admission, so that a late commit cannot land on the row's next owner."""


class Sampling(NamedTuple):
    """How each row picks its tokens. Only the last stage holds this."""

    marks: Tensor
    """[rows, vocabulary]"""
    bias: Tensor
    """[rows, vocabulary], added to the logits."""
    seed: Tensor
    """int64"""
    temperature: Tensor
    """Zero is greedy."""
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    top_k: Tensor
    """Zero is off."""
    min_length: Tensor
    """Stop ids cannot be picked at positions below this."""
    adjusted: Tensor
    """Zero when the row has no bias, penalty or `min_length`: the sampler then skips `marks` and `bias`."""
    forced: Tensor
    """Non-zero: while the script lasts, it replaces what the row would pick."""
    single: Tensor
    """Non-zero: the row rejects every draft."""


class Plan(NamedTuple):
    """What the host knows of a step.

    Sequences come in this order: `num_rounds` rounds of `width` token slots each; prefill chunks that reach their
    row's anchor; other prefill chunks. The first two kinds are sampled.
    """

    rows: Tensor
    """[sequences]"""
    offsets: Tensor
    """[sequences + 1]: each sequence's first token slot."""
    starts: Tensor
    """[sequences]: a prefill chunk's first position. Unused for rounds."""
    num_tokens: int
    num_rounds: int
    num_sampled: int
    width: int
    max_chunk: int
    """The longest prefill chunk, or zero."""


class Batch(NamedTuple):
    """A plan, completed on the device with what only the device knows."""

    plan: Plan
    page_table: Tensor
    """`Rows.page_table`"""
    first: Tensor
    """[sequences]: the position of the first token."""
    counts: Tensor
    """[sequences]: how many of its token slots are real. Zero for a finished row."""
    depth: Tensor
    """[sequences]: how many positions to sample. `counts` for a round; 1 for a chunk that reaches the anchor."""
    ids: Tensor
    """[tokens]. Padding is 0."""
    positions: Tensor
    """[tokens]. Padding is 0."""
    slots: Tensor
    """[tokens]: page * page size + place in the page. Padding is the spare page's first slot."""
