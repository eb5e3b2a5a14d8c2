"""`python -m tests.launch.data_program MODEL` is a user's program for Ray Data, which checks what it gets."""

import json
import os
import sys

import pytest
import ray
from transformers import AutoTokenizer

import enfilade
from tests import oracle
from tests.checkpoints import nudge_one_weight

TEXTS = [f"Text number {number}: " for number in range(10)]
BAD = {
    "the prompt is empty": {"prompt": ""},
    "neither a prompt nor messages": {},
    "context of 128": {"prompt": "x" * 200},
    "temperature must be": {"prompt": "a", "sampling_params": '{"temperature": -1}'},
    "not JSON": {"prompt": "a", "sampling_params": "{"},
    "role": {"messages": [{"role": None, "content": "a"}]},
}


class NamingItsActor(enfilade.BatchGenerator):
    def __call__(self, batch):
        return super().__call__(batch) | {"actor": [os.getpid()] * len(batch["id"])}


class ReplacingItsWeights(enfilade.BatchGenerator):
    def __call__(self, batch):
        nudge_one_weight(self._engine.config.model.folder)
        os._exit(1)  # Ray Data starts the actor again.


def check_refusals(model):
    def answer(generator, row):
        settings = {"model": model, "sampling_params": {"max_tokens": 1}}
        pool = ray.data.ActorPoolStrategy(size=1)
        rows = ray.data.from_items([row])
        return rows.map_batches(generator, fn_constructor_kwargs=settings, batch_size=1, compute=pool).take_all()

    with pytest.raises(Exception, match="has changed since this dataset began"):
        answer(ReplacingItsWeights, {"prompt": "a"})
    with pytest.raises(Exception, match="would replace the rows' column error"):  # A new dataset takes the new weights.
        answer(enfilade.BatchGenerator, {"prompt": "a", "error": 0.5})


def row(number):
    """One in 50 is bad, as are all of the first batch."""
    if number < 50 or number % 50 == 7:
        given = list(BAD.values())[number % len(BAD)]
    elif number % 3:
        given = {"prompt": TEXTS[number % 10]}
    else:
        given = {"messages": [{"role": "user", "content": TEXTS[number % 10]}], "sampling_params": '{"max_tokens": 3}'}
    return {"id": number, "prompt": None, "messages": None, "sampling_params": None} | given


def main(model):
    enfilade.init_ray(num_cpus=2)
    rows = list(map(row, range(1000)))
    answers = ray.data.from_items(rows, override_num_blocks=20).map_batches(
        NamingItsActor,
        fn_constructor_kwargs={
            "model": model,
            "max_model_len": 128,
            "sampling_params": {"temperature": 0, "max_tokens": 8, "ignore_eos": True},
        },
        batch_size=50,
        compute=ray.data.ActorPoolStrategy(size=2, max_concurrent_calls_per_actor=2, enable_true_multi_threading=True),
    )
    ray.data.DataContext.get_current().wait_for_min_actors_s = answers.context.wait_for_min_actors_s = 600
    found = sorted(answers.materialize().repartition(1).take_all(), key=lambda each: each["id"])
    assert [each["id"] for each in found] == list(range(1000))
    assert len({each["actor"] for each in found}) == 2

    tokenizer = AutoTokenizer.from_pretrained(model)
    wanted = {}
    for text in TEXTS:
        turn = [{"role": "user", "content": text}]
        chat = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
        wanted[text, False] = oracle.greedy(model, tokenizer.encode(text), 8, eos_token_id=None)
        wanted[text, True] = oracle.greedy(model, chat, 3, eos_token_id=None)
    for number, each in enumerate(found):
        assert each["prompt"] == rows[number]["prompt"]
        if number < 50 or number % 50 == 7:
            assert each["finish_reason"] == "error" and list(BAD)[number % len(BAD)] in each["error"], each
        else:
            ids = wanted[TEXTS[number % 10], number % 3 == 0]
            assert (list(each["generated_tokens"]), each["error"], each["finish_reason"]) == (ids, "", "length"), each
            assert each["generated_text"].strip() == json.loads(each["result"])["text"].strip()

    stages = ray.data.from_items([{"prompt": TEXTS[0]}]).map_batches(
        enfilade.BatchGenerator,
        fn_constructor_kwargs={"model": model, "pp": 2, "sampling_params": {"temperature": 0, "max_tokens": 1}},
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    assert [list(each["generated_tokens"]) for each in stages.take_all()] == [wanted[TEXTS[0], False][:1]]
    check_refusals(model)
    assert not ray._private.auto_init_hook.enable_auto_connect, "a stray call would start a Ray that calls out"
    print("1000 rows on two engines")


if __name__ == "__main__":
    main(sys.argv[1])
