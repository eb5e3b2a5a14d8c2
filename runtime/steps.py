"""What the driver and the ranks say to each other. All of it is plain data: msgpack turns the tuples into lists."""

from collections.abc import Sequence
from typing import Any, NamedTuple

PREFILL_SIZES = (64, 128, 256, 384, 512, 640, 768, 1024)
"""Ranks pad a small step's prompt tokens to one of these, and its chunks to `CHUNKS_IN_GRAPH` at most."""
CHUNKS_IN_GRAPH = 8

PageTableEntry = tuple[int, int, int]
"""(row, index in its page table, page)"""
BundleEntry = tuple[int, int, Sequence[int]]
"""(row, index in its page tables, the page of each sliding group)"""


class Budget(NamedTuple):
    """A rank's memory, in bytes."""

    spare: int
    """What is left for rows, snapshots and pages."""
    row: int
    """The cost of one row."""
    page: int
    """The cost of one page. A rank reports this and `row` as they are if all its layers form one KV cache group."""
    row_state: int
    """The part of a row that a snapshot copies."""
    features: int = 0
    """The part of `row_state` that holds the drafter's features, which a snapshot may lack."""
    feature_span: int = 0
    """`Drafter.feature_span`, whether or not snapshots have room for features."""
    graph_tokens: int = 0
    """The most tokens in a step that has a prefill and runs as a graph."""
    window: int = 0
    """The widest window of its paged state."""
    sliding_layers: Sequence[int] = ()
    """The part of a page that each cache with a window takes."""
    full_layers: int = 0
    """The part that all the other caches take."""
    page_table: int = 0
    """What each further KV cache group adds to a row."""
    lookahead: int = 0
    """`Drafter.lookahead`"""
    drafter_falls_behind: bool = False
    """`Drafter.may_fall_behind`"""


class RowParams(NamedTuple):
    """The part of a request that the device needs, apart from its tokens."""

    prompt_length: int
    limit: int
    """The length, prompt included, at which the row finishes."""
    min_length: int = 0
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    stop_ids: Sequence[int] = ()
    bias_ids: Sequence[int] = ()
    bias_values: Sequence[float] = ()
    speculate: bool = True
    forced: bool = False
    """The row emits the continuation that came with the request, its script, whatever the model picks."""
    single: bool = False
    """Each round commits a single token: the drafts are verified, and then all rejected. It is for benchmarks."""
    masked: bool = False
    """A grammar constrains the row, so each step that samples it brings its masks."""
    restricted: bool = False
    """It has no grammar, but reads masks too: those of `allowed_token_ids` or of a thinking budget."""
    unseeded: bool = False
    """Its seed is random. Nobody can ask for the same answer again, so its drafts may take the ratio test."""


class Admission(NamedTuple):
    """A row gets a new owner. After a preemption, `tokens` includes the answer so far."""

    row: int
    generation: int
    tokens: list[int]
    script: Sequence[int]
    snapshot_slot: int
    """The snapshot to restore per-row state from. With zero, that state starts as zeros."""
    page_copies: Sequence[tuple[int, int]]
    """(source page, target page) for each KV cache group, if the snapshot was taken inside a page."""
    params: RowParams


class Chunk(NamedTuple):
    """Part of a prefill."""

    row: int
    start: int
    size: int


class Step(NamedTuple):
    """One pass through all stages. Its sequences are its rounds, then its chunks."""

    id: int
    needs: int
    """The last earlier step whose commit a stage must apply first."""
    saves: list[tuple[int, int]]
    """(row, snapshot slot): the snapshots to take before the admissions."""
    admissions: list[Admission]
    pages: list[PageTableEntry]
    width: int
    """Token slots in each round: the anchor, which is the row's last token, and the drafts."""
    drafts: bool
    """Whether the step drafts for the next round. Most drafters write their context either way."""
    rounds: list[int]
    """The rows that decode."""
    chunks: list[Chunk]
    num_sampled: int
    """How many leading sequences are sampled: all the rounds, and the chunks that end their prefills."""
    logprobs: list[tuple[int, int]]
    """(sequence, top logprobs wanted)"""
    prompt_logprobs: list[tuple[int, int, int]]
    """(sequence, positions to score, top logprobs wanted)"""
    masks: Sequence[tuple[bytes, Sequence[int]]] = ()
    """(compressed bits of the allowed tokens, where they apply: sequence * width + position in the round)"""
    saves_without_features: Sequence[int] = ()
    """Indices into `saves`: the snapshots that leave the drafter's features out."""
    first_valid_positions: Sequence[tuple[int, int]] = ()
    """(row, position) for each admission that starts there without the drafter's features."""
    retired: Sequence[int] = ()
    """Rows that have lost their owner. Their features are cleared after the saves."""
    bundles: Sequence[BundleEntry] = ()
    """Like `pages`, for the sliding groups."""
    backlog: Sequence[Sequence[Chunk]] = ()
    """Passes of the drafter alone, before the step, over the tokens that it skipped while nothing was drafted."""

    @property
    def size(self) -> int:
        """Its token slots."""
        return len(self.rounds) * self.width + sum(chunk.size for chunk in self.chunks)


CAPTURE, RESTORE, FEATURE_RESTORE = "capture", "restore", "restore of features"


class Fault(NamedTuple):
    """A copy that failed. For a step that has saves or restores, every rank sends a receipt that lists its own."""

    kind: str
    entry: int
    """The index in the step's `saves` for a capture, and in its `admissions` for a restore."""
    cause: str


class Outcome(NamedTuple):
    """What a step did to a sampled sequence."""

    tokens: list[int]
    finish: str | None
    """None, "stop", "length" or "error"."""
    verified: int
    """How many drafts were verified."""
    proposal: Sequence[int] = ()
    """The drafts for the next round."""


class StepResult(NamedTuple):
    id: int
    outcomes: list[Outcome]
    logprobs: list[Any]
    """For each entry of `Step.logprobs`, a `(logprob, top ids, top logprobs)` for each new token."""
    prompt_logprobs: list[Any]
    """The same for `Step.prompt_logprobs`."""
    faults: Sequence[Fault] = ()
    """The driver adds these, from the receipts."""
