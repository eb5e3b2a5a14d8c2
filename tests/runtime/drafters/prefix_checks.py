"""What any drafter with features must propose after a prefix hit. The text would be right even if it had none."""

import json

from enfilade import LLM, Request
from tests.oracle import random_ids
from tests.runtime.helpers import assert_same_logprobs, greedy_params, ids_of

CLUMSY = {"worker_cls": "tests.probes:Clumsy", "max_num_seqs": 2, "rank_timeout": 60}


def assert_graphs_read_floors(target, speculative, length, trace, device="cuda", **options):
    """Hits with features, and without them after a failed restore, propose on a card what they do on the CPU."""
    stems, found = [random_ids(seed, length) for seed in range(2)], []
    options |= CLUMSY | {"dtype": "float32", "max_model_len": 200, "max_num_batched_tokens": 64, "show_progress": False}
    options |= {"num_gpu_blocks_override": 40, "prefix_checkpoint_bytes": 2**24, "trace_rounds": trace}
    for where in ("cpu", device):
        with LLM(target, speculative_config=speculative, device=where, **options) as llm:
            llm.generate([stem + random_ids(4, 8) for stem in stems], greedy_params(1))
            llm.engine.ranks.call("spoil", 0, "restore of features")
            llm.run([Request([*stem, 3], greedy_params(8), request_id=f"hit {i}") for i, stem in enumerate(stems)])
            stats = llm.engine.stats()
        assert (stats.hits_with_features, stats.hits_without_features, stats.failed_restores) == (1, 1, 1)
        rounds = map(json.loads, trace.read_text().splitlines())
        found.append(sorted((each["request_id"], each["position"], each["drafts"]) for each in rounds))
        trace.unlink()
    assert found[0] == found[1] and len(found[0]) > 8


class Hits:
    """`oracle(ids, floor)` proposes from a context that starts at `floor`. Three prompts take turns in two rows.

    They leave their stems at once, so that nearly all of the drafter's window comes from the checkpoint. A stem is
    several windows long, so the ring has wrapped.
    """

    def __init__(self, llm, oracle, length):
        self.llm, self.oracle, self.length = llm, oracle, length
        self.stems = [random_ids(seed, length) for seed in range(3)]
        self.prompts = [[*stem, 3] for stem in self.stems]
        assert length > 3 * llm.engine.capacity.feature_span > 0

    def play(self, prompts, count=6):
        """Each prompt's result, and its (ids, proposal) for each round. Some drafts are accepted, and some not."""
        params = greedy_params(count, logprobs=2)
        self.llm.engine.ranks.call("shadow")
        results = self.llm.run([Request(p, params, script=random_ids(9, count), forced=True) for p in prompts])
        seen = self.llm.engine.ranks.call("shadow")[-1]
        return [(r, [s for s in seen if s[0][: len(p)] == p]) for p, r in zip(prompts, results, strict=True)]

    def cold(self):
        self.llm.engine.reset_prefix_cache()
        plays = self.play(self.prompts)
        assert not any(result.cached_tokens for result, _ in plays)
        return plays

    def prime(self, seed=5):
        """Leave a checkpoint at the end of each stem, and other prompts' features in the rows."""
        self.llm.engine.reset_prefix_cache()
        self.play([stem + random_ids(4, 8) for stem in self.stems], 1)
        self.play([random_ids(seed + i, 30) for i in range(2)], 2)

    def assert_starts_at(self, play, cached, floor):
        result, seen = play
        assert result.cached_tokens == cached and seen
        limit = len(seen[0][0]) - 1 + len(result.token_ids)
        for ids, drafts in seen:
            wanted = self.oracle(ids, floor)
            assert drafts in (wanted, wanted[: limit - len(ids)])  # Some drafters stop at the request's limit.

    def assert_as_cold(self):
        cold, before = self.cold(), self.llm.engine.stats()
        self.prime()
        warm = self.play(self.prompts)
        assert [seen for _, seen in warm] == [seen for _, seen in cold]
        assert [result.cached_tokens for result, _ in warm] == [self.length] * 3
        self.assert_starts_at(warm[0], self.length, 0)
        history = self.prompts[1] + warm[1][0].token_ids
        self.assert_starts_at(self.play([[*history, 4]])[0], len(history) - 1, 0)
        after = self.llm.engine.stats()
        assert after.hits_with_features - before.hits_with_features == 4
        assert after.hits_without_features == before.hits_without_features
        assert after.checkpoint_bytes == after.checkpoints * self.llm.engine.capacity.snapshot_bytes > 0

    def assert_floored(self):
        """With `prefix_features` off."""
        cold, runs = self.cold(), []
        for seed in (5, 7):
            self.prime(seed)
            runs.append(self.play(self.prompts))
        assert [seen for _, seen in runs[0]] == [seen for _, seen in runs[1]] != [seen for _, seen in cold]
        self.assert_starts_at(runs[0][0], self.length, self.length)
        for (ours, _), (theirs, _) in zip(runs[0], cold, strict=True):
            assert_same_logprobs(ours.logprobs, theirs.logprobs)
        warm = self.llm.generate(self.prompts[:1], greedy_params(6))
        self.llm.engine.reset_prefix_cache()
        assert warm[0].cached_tokens and ids_of(warm) == ids_of(self.llm.generate(self.prompts[:1], greedy_params(6)))
        stats = self.llm.engine.stats()
        assert (stats.hits_with_features, stats.hits_without_features) == (0, 7)

    def assert_features_return(self):
        """A checkpoint loses them. A conversation from there has none until one of its turns has filled the window."""
        engine, prompt, cached = self.llm.engine, self.prompts[0], self.length
        self.prime()
        engine.ranks.call("spoil", engine.config.num_ranks - 1, "restore of features")
        for count in (4, engine.capacity.feature_span):
            (play,) = self.play([prompt], count)
            self.assert_starts_at(play, cached, cached)
            prompt, cached = prompt + play[0].token_ids, len(prompt) + count - 1
        before = engine.stats()
        self.assert_starts_at(self.play([prompt])[0], cached, 0)
        assert engine.stats().hits_with_features == before.hits_with_features + 1

    def assert_failed_copies_harm_nobody(self):
        engine, cold = self.llm.engine, self.cold()
        for rank, kind in (0, "restore"), (engine.config.num_ranks - 1, "restore"), (0, "capture"):
            before = engine.stats()
            engine.ranks.call("spoil", rank, kind)
            self.prime()
            plays, after = self.play(self.prompts), engine.stats()
            assert sorted(result.cached_tokens for result, _ in plays)[1:] == [self.length] * 2
            for (ours, seen), (theirs, wanted) in zip(plays, cold, strict=True):
                assert_same_logprobs(ours.logprobs, theirs.logprobs)
                assert seen[-len(wanted) :] == wanted  # Before those, a rank may have drafted from nonsense.
            failures = after.failed_restores - before.failed_restores, after.failed_captures - before.failed_captures
            assert failures == (kind == "restore", kind == "capture") and engine.restarts == 0
