"""The tensors that ops share. Integers are int32 and reals float32, unless a field says otherwise."""

from collections.abc import Callable, Hashable
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from enfilade.kernels.formats import Matrix, Stack

SPARE_ROW = 0
"""Padding sequences point at this row. It is always finished."""
SPARE_PAGE = 0
"""Padding tokens write to this page. Nothing reads it."""

# Why a row has stopped.
LIVE, STOPPED, AT_LIMIT, NOT_FINITE = range(4)

# A mark says what a token id means to a row: two flags, and above them how often the row has generated it.
IN_PROMPT = 1
IS_STOP = 2
GENERATED = 4

# The columns of a commit: one entry for each sampled sequence, saying what a round did to its row.
# LENGTH is absolute, so applying an entry twice is harmless. VERIFIED and NUM_DRAFTS count this round's drafts and the
# next one's. With K = `Rows.drafts.shape[1]`, the header is followed by K + 1 new tokens (COUNT of them are real)
# and K next drafts.
ROW, GENERATION, LENGTH, FINISH, COUNT, VERIFIED, NUM_DRAFTS, HEADER = range(8)


Leaves = tuple[int, ...]
"""Cuts a range into 1, 2, 4 or 8 leaves of a binary tree: where each starts, then the end. Any may be empty."""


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


class Distributions(NamedTuple):
    """What each row's drafts were drawn from, for the ratio test. A token's log probability is `score - log_mass`."""

    scores: Tensor
    """[rows, K, vocabulary]: the drafter's logits after bias, penalties and temperature."""
    cut: Tensor
    """[rows, K]: the filters dropped all lower scores."""
    log_mass: Tensor
    """[rows, K]. It is infinite where no draft could be drawn."""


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
    """Flags. 1: the row has a bias, penalty or `min_length`, so `marks` and `bias` apply. 2: it ignores the mask.
    4: its seed is random, so its drafts may take the ratio test."""
    forced: Tensor
    """Non-zero: while the script lasts, it replaces what the row would pick."""
    single: Tensor
    """Non-zero: the row rejects every draft."""
    drafted: Distributions | None = None
    """Without it, no row takes the ratio test."""


MAX_SHARDED_TOP_K = 256
"""The largest top-k for which shards can list their best scores to each other."""


class VocabShard(NamedTuple):
    """One of the shards that divide the token ids, in equal runs."""

    first_id: int
    exchange: Callable[[Tensor], Tensor]
    """Gives every shard's tensor, stacked, as an all-gather does."""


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
    max_end: int = 2**30
    """No prefill chunk reaches this position."""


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
    """[tokens]: page * page size + offset in the page. Padding is the spare page's first slot."""
    first_key: int = 0
    """0 or 1. Attention reads no position before this one, and a token there gets zeros."""
    schedules: dict[Hashable, Tensor] | None = None
    """Where attention may keep how it divides the keys, so that only the first layer works it out. From then on, no
    tensor above may be written, nor any cache before `first`: later layers read those early."""


class HeadOptions(NamedTuple):
    """What some families do to queries, keys and values, beyond a norm of each head and RoPE."""

    keys_are_values: bool = False
    """There is no value projection. The values are the keys as they were before their norm and RoPE."""
    norm_values: bool = False
    """Values get an RMS norm with no gain."""
    half_head_pairs: bool = False
    """Channel i turns toward channel i + head size / 2, even where only the first few such pairs turn."""
    query_scales: Tensor | None = None
    """[positions]: a factor for the queries at each position."""
    mean_squares: Tensor | None = None
    """[tokens, 2]: of all the queries and of all the keys, for norms across heads. Each head then has its own gains."""


PLAIN_HEADS = HeadOptions()


class NormedUpdate(NamedTuple):
    """A sublayer's output, which is normed before it enters the residual, as in Gemma. Gains are float32."""

    values: tuple[Tensor, ...]
    """One or two branches, each [tokens, hidden], in the activations' type or float32."""
    gain: Tensor
    """[hidden]: of the norm of the branches' sum."""
    branch_gains: Tensor | None = None
    """[2, hidden]: two branches each get a norm before they are added up."""
    scale: Tensor | None = None
    """[1]: a factor for the whole residual, once it has the update."""


class Tokens(NamedTuple):
    """A batch, token by token, for the ops that keep rings. A sequence's tokens are neighbours, in order.

    A ring is [rows, size, ...], with position p at p modulo its size, which may be any number.
    """

    rows: Tensor
    """[tokens]. Padding is the spare row, and has zeros in the other fields."""
    positions: Tensor
    before: Tensor
    """[tokens]: how many tokens of its sequence come before it in this step."""
    after: Tensor
    direct: int
    """Tokens in slots below this may be written to a ring before attention, which has spare room for them."""


class Entries(NamedTuple):
    """A paged cache of compressed keys. Entry j stands for `ratio` tokens, and is made at the last of them."""

    cache: Tensor
    """[pages, page size / ratio, a key]"""
    page_table: Tensor
    ratio: int


class Compressor(NamedTuple):
    ape: Tensor
    """[ratio, width]: added to the scores. The width is the key's size, or twice that where groups overlap."""
    norm: Tensor
    """[size], in the activations' type."""
    eps: float
    indexes: bool
    """Whether it makes index keys."""


class Compression(NamedTuple):
    """A compressor's work in one step: write the entries that the tokens complete, and keep the tokens in `tail`.

    An entry pools its tokens' values by a softmax for each channel. Where groups overlap it takes the first half of the
    channels from the group before, and the second half from its own. It is then normed, and rotated as its first token.
    A packed index key also passes through the Hadamard matrix.
    """

    projected: Tensor
    """[tokens, 2 * width], with any stride between tokens: values, then scores."""
    compressor: Compressor
    tail: Tensor
    """A ring of the same."""
    entries: Entries


class HyperConnection(NamedTuple):
    """The hyper-connection before a sublayer, or before a head. With n streams, m is n (n + 2), or n for a head."""

    fn: Tensor
    """[m, n * hidden]"""
    base: Tensor
    """[m]"""
    scale: Tensor
    """[3], or [1] for a head."""
    norm: Tensor
    """[hidden], in the activations' type."""
    eps: float
    """The epsilon of the RMS norms."""
    gate_eps: float
    iterations: int


class Update(NamedTuple):
    """A sublayer's output, which has yet to enter the streams."""

    values: Tensor
    """[tokens, hidden], in the activations' type or float32."""
    gates: Tensor
    """[tokens, n + 1, n]: how much of stream i goes to stream j. The last row is for `values`."""


class Scoring(IntEnum):
    """How a router's logits become scores."""

    SQRT_SOFTPLUS = 0
    SOFTMAX = 1
    SIGMOID = 2


class Router(NamedTuple):
    weight: Tensor
    """[experts, hidden], in the activations' type. With `gates_shared` it has one more row."""
    top_k: int
    scoring: Scoring
    normalise: bool
    """Whether the chosen scores are divided by their sum."""
    scale: float = 1.0
    bias: Tensor | None = None
    """[experts]: added to the scores for the choice only."""
    table: Tensor | None = None
    """int64 [vocabulary, top k]: the experts of each token id, in place of a choice."""
    logit_bias: Tensor | None = None
    """[experts]: added to the logits."""
    expert_scales: Tensor | None = None
    """[experts]: a last factor for each expert's weight."""
    groups: int = 1
    top_groups: int = 1
    """Experts come only from this many of `groups` equal runs: those whose two best biased scores add up to most."""
    gates_shared: bool = False
    """Whether the sigmoid of the last row's logit is the shared expert's weight."""

    @property
    def num_experts(self) -> int:
        return len(self.weight) - self.gates_shared


class Routes(NamedTuple):
    experts: Tensor
    """[tokens, top k]"""
    weights: Tensor
    shared_weights: Tensor | None = None
    """[tokens]: the shared expert's, if they are not 1."""


class Activation(IntEnum):
    """How an MLP joins its gate and its up projection. Kernels are compiled for each."""

    NONE = 0
    """Inside the matmul kernels: there is no gate."""
    SILU = 1
    """`silu(gate) * up`"""
    GELU = 2
    """`gelu(gate) * up`, with the tanh approximation."""
    SWIGLU_OAI = 3
    """gpt-oss's `gate * sigmoid(1.702 * gate) * (up + 1)`. Only experts have it."""


class Experts(NamedTuple):
    """A rank's experts. The rows of a W13 are the gate's, then the up projection's."""

    w13: Stack
    """[local experts, 2 * width, hidden]"""
    w2: Stack
    """[local experts, hidden, width]"""
    first: int
    """The global id of the first local expert."""
    total: int
    limit: float
    """The gate is clamped to at most this, and the up projection to plus or minus this. It may be infinite."""
    shared: tuple[Matrix, Matrix] | None = None
    """W13 and W2 of an expert that every token takes. Its width may differ, and it has no biases."""
    activation: Activation = Activation.SILU
    w13_bias: Tensor | None = None
    """[local experts, 2 * width], added before the clamp."""
    w2_bias: Tensor | None = None
    """[local experts, hidden], added before the route's weight. Of the ranks that split an expert, one has it."""
    leaves: Leaves = ()
    """For invariant backends, of the local experts. A leaf adds its experts' weighted outputs in the router's order,
    and the first leaf then adds the shared expert's. The leaves are added pairwise. With none given, there is one."""


class DeltaNet(NamedTuple):
    """A Gated DeltaNet layer, between its projections. Its channels are the queries, the keys and then the values."""

    taps: Tensor
    """[taps, channels], in the activations' type. The last is the current token's."""
    rates: Tensor
    """[heads]: a token decays the state by `exp(-rate * softplus(a + step_bias))`."""
    step_bias: Tensor
    norm: Tensor
    """[value size]"""
    eps: float


DELTA_LAG = 4
"""A head of Gated DeltaNet stores its state once in this many one-token steps."""


class DeltaState(NamedTuple):
    """What a Gated DeltaNet layer keeps. Fields may have any stride between rows, and zeros are an empty sequence.

    A round's tokens stay pending, and the row's next step replays those before its own first position. So rejected
    drafts need no undoing, and a copy of a row can go on from any position of its last round. A backend may also leave
    the tokens of earlier rounds pending, while there is room.
    """

    matrix: Tensor
    """[rows, heads, key size, value size]: the state S after the tokens before `position`. Sizes are 128 at most."""
    position: Tensor
    """[rows, heads]"""
    pending: Tensor
    """[rows, heads, widest round or more, key size + value size + 1]: from `position` on, each token's key, delta and
    decay."""
    ring: Tensor
    """[rows, taps - 1 + widest round, channels], in the activations' type: the convolution's inputs."""
