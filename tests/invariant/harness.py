"""Runs the same requests in many ways, and compares every logit with that of each request alone, bit for bit."""

import os
import signal
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from unittest import mock

import torch

from enfilade import LLM, Request, SamplingParams
from enfilade.launch.tools.transformers_model import load_transformers
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from tests.invariant.kinds import KINDS
from tests.oracle import random_ids
from tests.probes import ORACLE

LONG = (636, 1, 17, 123, 251)
"""Of the prompts. The first spans several of attention's splits, and answers cross positions 128, 256 and 640."""
SHORT = (123, 1, 17)
ANSWER, MIDWAY = 12, 5
SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.3}
ENGINE = {
    "logprobs_mode": "raw_logits",
    "max_logprobs": -1,
    "max_model_len": 656,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 1024,
    "num_gpu_blocks_override": 256,
    "prefix_checkpoint_bytes": 2**26,
    "enable_prefix_caching": False,
    "enforce_eager": True,
    "worker_cls": "tests.probes:PaddingWorker",
    "show_progress": False,
    "rank_timeout": 120,
}
GRAPHS = {"enforce_eager": False}
GPU_BACKENDS = {"triton": "bfloat16", "sm70": "float16"}


def on_gpu(kernels):
    return {"device": "cuda", "kernels": kernels, "dtype": GPU_BACKENDS[kernels]}


def first_change(found, wanted):
    """Where two lists of answers' logprobs first differ in a token, a bit or a top list's order, or None."""
    for i, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        for j, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            if (a.token_id, a.logprob, list(a.top.items())) != (b.token_id, b.logprob, list(b.top.items())):
                gaps = [abs(value - b.top[token]) for token, value in a.top.items() if token in b.top]
                count, largest = sum(map(bool, gaps)), max(gaps, default=0)
                return f"request {i}, token {j}: {count} values differ, by up to {largest:.1e}"
    return None


def assert_same(changes):
    changed = [f"{axis}: {change}" for axis, change in changes.items() if change]
    assert not changed, "\n".join(changed)


@contextmanager
def midway(llm, act):
    """Call `act` between two steps, once with each sequence that has got `MIDWAY` tokens into its answer."""
    scheduler, seen = llm.engine._scheduler, set()
    schedule = scheduler.schedule

    def interrupted():
        for seq in list(scheduler.running):
            if seq not in seen and len(seq.tokens) - seq.params.prompt_length >= MIDWAY:
                seen.add(seq)
                act(seq)
        return schedule()

    with mock.patch.object(scheduler, "schedule", interrupted):
        yield
    assert seen


class Trial:
    """One model under one set of options. A method that starts an engine returns each of its axes' `first_change`."""

    def __init__(self, kind, folder, lengths=None, top=-1, **options):
        self.kind = KINDS[kind]
        self.options = ENGINE | {"device": "cpu", "batch_invariant": True} | self.kind.options | options
        is_on_gpu = self.options["device"] == "cuda"
        self.folder = self.kind.write(folder, is_on_gpu)
        lengths = lengths or (LONG if is_on_gpu or self.kind.is_long else SHORT)
        self.requests = []
        for i, length in enumerate(lengths):
            settings = SAMPLED if i % 2 else {"temperature": 0}
            params = SamplingParams(seed=i, max_tokens=ANSWER, ignore_eos=True, logprobs=top, **settings)
            self.requests.append(Request(random_ids(i, length), params))

    def engine(self, **changes):
        return LLM(self.folder, **self.options | changes)

    @cached_property
    def wanted(self):
        """Each request alone on one rank: in one chunk, and with no padding, drafts or prefix cache."""
        with self.engine() as llm:
            return self._alone(llm)

    def plainly(self):
        with self.engine() as llm:
            if "wanted" not in vars(self):  # It saves a start.
                self.wanted = self._alone(llm)
            changes = {"batch": self.change(llm.run(self.requests)), "rescoring": self._rescoring(llm)}
            with midway(llm, llm.engine._scheduler.add_first):  # As the scheduler does when it is short of pages.
                return changes | {"preemption": self.change(llm.run(self.requests))}

    def in_graphs(self):
        """The CPU pads as graphs would. The drafter is wrong from another place in each round."""
        with self.engine(**GRAPHS, **ORACLE) as llm:
            padded = llm.run([replace(request, speculate=False) for request in self.requests])
            return {"graphs": self.change(padded), "drafts": self._drafting(llm)}

    def in_chunks(self):
        with self.engine(max_num_batched_tokens=37, enable_prefix_caching=True) as llm:
            return {"chunks": self.change(self._alone(llm)), "prefix hit": self._continuing(llm)}

    def with_other_sizes(self):
        """The context sets the lengths of the RoPE table and the page table."""
        with self.engine(max_model_len=1001, block_size=256) as llm:
            return {"context and page": self.change(llm.run(self.requests))}

    def with_another_drafter(self):
        with self.engine(speculative_config=self.kind.drafter | {"num_speculative_tokens": 2}) as llm:
            results = llm.run(self.requests)
        assert any(result.draft_tokens for result in results)
        return {self.kind.drafter["method"]: self.change(results)}

    def on_ranks(self, kill=False, **layout):
        with self.engine(**GRAPHS, **ORACLE, **layout) as llm:
            plain = llm.run([replace(request, speculate=False) for request in self.requests])
            changes = {"layout": self.change(plain), "drafts": self._drafting(llm), "rescoring": self._rescoring(llm)}
            return changes | {"killed rank": self._recovering(llm)} if kill else changes

    @torch.no_grad()
    def errors(self):
        """With the flag and without, the median distance of the first prompt's logits from transformers' wider ones."""
        prompt, params = self.requests[0].prompt, SamplingParams(max_tokens=1, prompt_logprobs=-1)
        config = resolve(EngineOptions.from_keywords(self.folder, **self.options))
        wider = "float64" if config.dtype == "float32" else "float32"
        model = load_transformers(config, wider, "cpu", attn_implementation="eager", experts_implementation="eager")
        wanted = model(input_ids=torch.tensor([prompt[:-1]]), use_cache=False).logits[0]
        errors = []
        for invariant in (True, False):
            with self.engine(batch_invariant=invariant, fp8_activations=False) as llm:
                scored = llm.generate([prompt], params)[0].prompt_logprobs[1:]
            logits = torch.tensor([[entry.top[token] for token in range(len(entry.top))] for entry in scored])
            errors.append(float((logits - wanted).abs().mean(1).median()))
        return errors

    def _alone(self, llm):
        return [llm.run([request])[0] for request in self.requests]

    def change(self, results, start=0):
        return first_change([each.logprobs for each in results], [each.logprobs[start:] for each in self.wanted])

    def _answered(self):
        return zip(self.requests, (result.token_ids for result in self.wanted), strict=True)

    def _drafting(self, llm):
        results = llm.run([replace(request, script=answer) for request, answer in self._answered()])
        assert 0 < sum(result.accepted_tokens for result in results) < sum(result.draft_tokens for result in results)
        return self.change(results)

    def _rescoring(self, llm):
        params = SamplingParams(max_tokens=1, prompt_logprobs=self.requests[0].params.logprobs)
        results = llm.generate([request.prompt + answer for request, answer in self._answered()], params)
        rescored = [result.prompt_logprobs[-ANSWER:] for result in results]
        return first_change(rescored, [result.logprobs for result in self.wanted])

    def _continuing(self, llm):
        """Half of each answer is decoded, and is then the end of a prompt."""

        def forced(request, prompt, script):
            return Request(prompt, replace(request.params, max_tokens=len(script)), script=script, forced=True)

        results = []
        for request, answer in self._answered():
            llm.run([forced(request, request.prompt, answer[:MIDWAY])])
            results += llm.run([forced(request, request.prompt + answer[:MIDWAY], answer[MIDWAY:])])
        assert results[0].cached_tokens > 0.75 * len(self.requests[0].prompt)
        return self.change(results, MIDWAY)

    def _recovering(self, llm):
        victims = [llm.engine.rank_status()[-1].pid]

        def kill(_):
            if victims:
                os.kill(victims.pop(), signal.SIGKILL)

        with midway(llm, kill):
            results = llm.run([replace(request, speculate=False) for request in self.requests])
        assert llm.engine.restarts == 1
        return self.change(results)
