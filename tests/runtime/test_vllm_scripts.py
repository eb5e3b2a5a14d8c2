"""The calls that vLLM's offline examples make."""

import pytest
from transformers import AutoTokenizer

from enfilade import LLM, ConfigError, InvalidRequest, SamplingParams, TextPrompt, TokensPrompt
from tests import oracle as hf
from tests.runtime.helpers import greedy_params, ids_of

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def test_a_chat_is_what_transformers_renders_and_generates(plain, tiny_qwen3):
    params = plain.get_default_sampling_params()
    params.max_tokens, params.temperature, params.ignore_eos = 6, 0, True
    theirs = AutoTokenizer.from_pretrained(tiny_qwen3)
    for template in (None, "{% for m in messages %}{{ mark + m.content }}{% endfor %}"):
        text = theirs.apply_chat_template(CHAT, chat_template=template, tokenize=False, mark="#")
        results = plain.chat([CHAT, CHAT[1:]], params, chat_template=template, chat_template_kwargs={"mark": "#"})
        assert [result.prompt == text for result in results] == [True, False]
        assert results[0].outputs[0].token_ids == hf.greedy(tiny_qwen3, theirs.encode(text), 6, eos_token_id=None)
    assert [result.finished for result in plain.chat(CHAT, params, use_tqdm=False)] == [True]
    with pytest.raises(InvalidRequest, match="messages"):
        plain.chat("Hello")


def test_a_field_that_is_set_afterwards_is_checked(plain):
    params = SamplingParams(spaces_between_special_tokens=False)
    params.top_p = 2
    with pytest.raises(InvalidRequest, match="top_p must be at most 1"):
        plain.generate("a", params)
    with pytest.raises(AttributeError, match="temprature"):
        params.temprature = 0


def test_prompts_as_dicts_and_the_cumulative_logprob(plain, tiny_qwen3):
    ids = plain.get_tokenizer().encode("rain")
    prompts = [TextPrompt(prompt="rain"), TokensPrompt(prompt_token_ids=ids), {"prompt_token_ids": ids, "prompt": "x"}]
    results = plain.generate(prompts, greedy_params(5, logprobs=0), lora_request=None)
    answer = hf.greedy(tiny_qwen3, ids, 5, eos_token_id=None)
    assert ids_of(results) == [answer] * 3
    wanted = sum(line[token] for line, token in zip(hf.logprobs(tiny_qwen3, ids + answer)[3:], answer, strict=False))
    assert results[0].outputs[0].cumulative_logprob == pytest.approx(wanted.item(), abs=1e-3)
    assert plain.generate("rain", greedy_params(1))[0].cumulative_logprob is None
    with pytest.raises(InvalidRequest, match="multi_modal_data"):
        plain.generate({"prompt": "a", "multi_modal_data": {"image": 1}})


def test_a_change_to_the_tokenizer_leaves_the_engines_alone(plain):
    plain.get_tokenizer().add_tokens(["drizzle"])
    assert len(plain.get_tokenizer().encode("drizzle")) == 1
    assert plain.generate("drizzle", greedy_params(1))[0].prompt_tokens == 7


def test_resetting_the_prefix_cache(oracle):
    def cached():
        return oracle.generate([hf.random_ids(77, 40)], greedy_params(1))[0].num_cached_tokens

    assert [cached(), cached(), oracle.reset_prefix_cache(), cached()] == [0, 32, True, 0]


@pytest.mark.parametrize("use_tqdm", [True, False])
def test_the_bar_counts_prompts(plain, capsys, use_tqdm):
    plain.generate(["a", "b", "c"], greedy_params(2, n=2), use_tqdm=use_tqdm)
    captured = capsys.readouterr()
    assert ("3/3" in captured.err, captured.out) == (use_tqdm, "")


def test_the_usual_keywords(tiny_qwen3):
    usual = {"swap_space": 4, "task": "generate", "limit_mm_per_prompt": {"image": 0}, "gpu_memory_utilization": None}
    drafter = {"spec_method": "ngram", "spec_tokens": 2}
    with LLM(
        model=tiny_qwen3, device="cpu", chat_template="{{ 'hi' }}", show_progress=False, **usual, **drafter
    ) as llm:
        assert llm.engine.config.max_drafts == 2
        assert llm.chat(CHAT, greedy_params(1))[0].prompt == "hi"
    with pytest.raises(ConfigError, match=r"enable_lora must be .* cpu_offload_gb must be"):
        LLM(tiny_qwen3, enable_lora=True, cpu_offload_gb=4)
