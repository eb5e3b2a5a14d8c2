"""The shapes that graphs have, and how a step is filled up to one with the spare row. Every rank pads alike."""

from enfilade.kernels.backends import VOLTA
from enfilade.kernels.layouts import SPARE_ROW
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.models import model_class
from enfilade.runtime.steps import CHUNKS_IN_GRAPH, PREFILL_SIZES, Chunk, Step

_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 257, 16), *range(288, 513, 32))
_ROUND_TOKENS = (32, 128, 256, 512, 1024)
"""The sizes of the rounds beside a prefill. They are few, since each multiplies the graphs."""
_TOKENS_WITHOUT_ROUNDS = (160, 192)
"""More sizes for a prefill with no rounds beside it. Past 128 rows, padding makes a matmul slower."""
_MOST_TOKENS = 1536
_AT_HIDDEN_SIZE = 2560
"""At this hidden size, an H100 computes `_MOST_TOKENS` in the time that its host needs to launch the layers."""
_UNSAMPLED = 2
"""The chunks in a graph that do not end their prefills."""
MOST_SAMPLED_CHUNKS = CHUNKS_IN_GRAPH - _UNSAMPLED
"""A padded step can sample this many sequences more than there are rows."""


def graph_sizes(config: EngineConfig, rows: int, width: int) -> list[int]:
    """The batch sizes to capture, up to the largest microbatch that the scheduler can make."""
    if config.options.enforce_eager:
        return []
    pp = config.options.pipeline_parallel_size
    largest = min(-(-rows // pp), config.max_num_batched_tokens // width, _SIZES[-1])
    return [size for size in _SIZES if size < largest] + [largest]


def graph_tokens(config: EngineConfig) -> int:
    """The most tokens in a graph with a prefill. With more, the GPU is slower than its host, and padding is a loss."""
    if config.device != "cuda" or config.options.enforce_eager:
        return 0
    _, hidden = model_class(config.model.architecture).depth_and_width(config.model)
    slowdown = 6 if config.kernels == VOLTA else 1
    speed = config.options.tensor_parallel_size * (_AT_HIDDEN_SIZE / hidden) ** 2 / slowdown
    return min(int(_MOST_TOKENS * min(speed, 1)), config.max_num_batched_tokens)


def sampled_chunks(tokens: int) -> int:
    """The sampled chunks of a graph. The smallest has few, so that attention still splits a long context's keys."""
    return 2 if tokens == PREFILL_SIZES[0] else MOST_SAMPLED_CHUNKS


def fill_chunks(sampled: list[Chunk], others: list[Chunk], tokens: int) -> list[Chunk] | None:
    """Pad the sampled and the other chunks to those of a graph for `tokens`. Returns None if they do not fit.

    Each padding chunk has one token, but the last takes all the tokens that are left.
    """
    sampled_padding = sampled_chunks(tokens) - len(sampled)
    other_padding = _UNSAMPLED - len(others)
    one_token = [Chunk(SPARE_ROW, 0, 1)]
    chunks = sampled + one_token * sampled_padding + others + one_token * other_padding
    left = tokens - sum(chunk.size for chunk in chunks)
    if min(sampled_padding, other_padding, left) < 0:
        return None
    if left:
        if not sampled_padding and not other_padding:
            return None
        last_padding = -1 if other_padding else len(sampled) + sampled_padding - 1
        chunks[last_padding] = Chunk(SPARE_ROW, 0, 1 + left)
    return chunks


class PrefillPadding:
    def __init__(self, config: EngineConfig, rows: int) -> None:
        most = graph_tokens(config)
        rounds = {(0, 1)}  # (count, width)
        for width in (length + 1 for length in config.draft_lengths):
            if sizes := graph_sizes(config, rows, width):
                rounds |= {(min(-(-tokens // width), sizes[-1]), width) for tokens in _ROUND_TOKENS}
        shapes = [(count, width, tokens) for count, width in rounds for tokens in PREFILL_SIZES]
        shapes += [(0, 1, tokens) for tokens in _TOKENS_WITHOUT_ROUNDS]
        shapes.sort()
        self.shapes = [(count, width, tokens) for count, width, tokens in shapes if count * width + tokens <= most]
        """(rounds, their width, prefill tokens)"""

    def __call__(self, step: Step) -> Step | None:
        """Pad a step that has chunks to the smallest shape that holds it. Returns None if there is none."""
        if not step.chunks or step.prompt_logprobs:  # Prompt logprobs need the hidden states, which no graph keeps.
            return None
        real = len(step.rounds)
        sampled = step.chunks[: step.num_sampled - real]
        others = step.chunks[step.num_sampled - real :]
        for count, width, tokens in self.shapes:
            if count >= real and width == step.width and (chunks := fill_chunks(sampled, others, tokens)):
                return _with_rounds(step._replace(chunks=chunks, num_sampled=real + sampled_chunks(tokens)), count)
        return None


def _with_rounds(step: Step, count: int) -> Step:
    """Pad the rounds to `count`. The padding comes before the chunks, so their indices move up."""
    real = len(step.rounds)
    padding = count - real
    first_chunk_slot = real * step.width
    padding_slots = padding * step.width
    return step._replace(
        rounds=step.rounds + [SPARE_ROW] * padding,
        num_sampled=step.num_sampled + padding,
        logprobs=[(i if i < real else i + padding, top) for i, top in step.logprobs],
        masks=[
            (mask, [slot if slot < first_chunk_slot else slot + padding_slots for slot in slots])
            for mask, slots in step.masks
        ],
    )
