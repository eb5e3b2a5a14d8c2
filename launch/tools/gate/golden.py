"""The golden: the gate's sequences with transformers' logprobs, and the file that holds them."""

import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from enfilade.launch.output import write_atomically
from enfilade.launch.tools.gate.fingerprint import digest
from enfilade.launch.tools.gate.judge import Figures, Top
from enfilade.launch.tools.stored import read_stored
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError

FORMAT, VERSION = "enfilade-golden", 1
SEQUENCES, LONGEST_PROMPT, FORCED_STEPS = 48, 256, 16
# The shortest and the longest, and those that end on either side of a page's or a tile's edge.
_EDGES = (1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 255, LONGEST_PROMPT)


class Case(NamedTuple):
    prompt: list[int]
    forced: list[int]
    """The prefill emits the first, and each decode step one more."""
    tops: Sequence[Top] = ()
    """The reference's distribution at the position of each forced id."""


class Golden(NamedTuple):
    fingerprint: Mapping[str, str]
    dtype: str
    """The type that the reference ran in."""
    own_errors: Mapping[str, Figures]
    """By 16-bit type, transformers' distance from itself in float32."""
    source: Mapping[str, str]
    """The device and library versions that recorded it, for people to read."""
    cases: Sequence[Case]

    @property
    def positions(self) -> int:
        return sum(len(case.forced) for case in self.cases)


def seeded_cases(vocab_size: int) -> list[Case]:
    # In bfloat16, transformers can be nats off in a sequence's first positions, and one such case makes the limit on
    # regret useless. So there are only two very short prompts, and with this seed neither does that to SmolLM2.
    generator = random.Random(1)
    lengths = [*_EDGES, *(generator.randint(3, LONGEST_PROMPT) for _ in range(SEQUENCES - len(_EDGES)))]
    generator.shuffle(lengths)
    ids = range(vocab_size)
    return [Case(generator.choices(ids, k=length), generator.choices(ids, k=FORCED_STEPS + 1)) for length in lengths]


def write_golden(path: Path, golden: Golden) -> None:
    content = {
        "format": FORMAT,
        "version": VERSION,
        "source": golden.source,
        "fingerprint": golden.fingerprint,
        "dtype": golden.dtype,
        "own_errors": {dtype: figures._asdict() for dtype, figures in golden.own_errors.items()},
        "sequences": [
            {
                "prompt": case.prompt,
                "forced": case.forced,
                "top_ids": [list(top) for top in case.tops],
                "top_logprobs": [[round(value, 6) for value in top.values()] for top in case.tops],
            }
            for case in golden.cases
        ],
    }
    write_atomically(path, json.dumps(content | {"sha256": digest(content)}, separators=(",", ":")) + "\n")


def read_golden(path: Path) -> Golden:
    content = read_stored(path, FORMAT, VERSION, noun="golden", not_ours="a golden; `launch gate --record` makes one")
    try:
        if content.pop("sha256") != digest(content):
            raise ValueError("its checksum does not match")
        return _parse(content)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ConfigError(f"{path} is damaged: {cause}") from None


def _parse(content: dict[str, Any]) -> Golden:
    check = Checks(ValueError)

    def top(ids: Any, logprobs: Any) -> Top:
        values = [check.real("a logprob", value, -1e38, 0) for value in logprobs]
        if not values or values != sorted(values, reverse=True):
            raise ValueError("a position's logprobs are absent or out of order")
        return dict(zip(check.ids("top_ids", ids), values, strict=True))

    def case(entry: Any) -> Case:
        prompt, forced = check.ids("a prompt", entry["prompt"]), check.ids("forced", entry["forced"])
        tops = [top(*pair) for pair in zip(entry["top_ids"], entry["top_logprobs"], strict=True)]
        if not prompt or not 2 < len(forced) == len(tops):
            raise ValueError("a sequence is incomplete")
        return Case(prompt, forced, tops)

    def figures(entry: Any) -> Figures:
        regret, mean, p99 = (check.real(name, entry[name], 0) for name in ("regret", "mean", "p99"))
        return Figures(regret, mean, p99, check.integer("missing", entry["missing"], 0))

    if not (cases := [case(entry) for entry in content["sequences"]]):
        raise ValueError("it has no sequences")
    own_errors = {dtype: figures(entry) for dtype, entry in content["own_errors"].items()}
    fingerprint = {part: content["fingerprint"][part] for part in ("config", "weights")}
    if "quantization" in content["fingerprint"]:
        fingerprint["quantization"] = content["fingerprint"]["quantization"]
    dtype = check.choice("dtype", content["dtype"], ("float32", "bfloat16", "float16"))
    return Golden(fingerprint, dtype, own_errors, dict(content["source"]), cases)
