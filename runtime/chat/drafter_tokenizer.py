"""Checks that a draft model's token ids mean what the target's do."""

from enfilade.runtime.chat.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import ConfigError


def check_drafter_tokenizer(config: EngineConfig) -> None:
    """The sizes in config.json include padding, so they are compared only if there is no tokenizer to go by."""
    if not (config.speculative and (drafter := config.speculative.draft_model)):
        return
    if has_tokenizer(drafter.folder) and (tokenizer := load_tokenizer(config)):
        difference = _first_difference(Tokenizer(drafter.folder), tokenizer)
        problem = difference and f"has another tokenizer than {config.options.model}: {difference}"
    elif drafter.vocab_size != config.model.vocab_size:
        problem = (
            f"has {drafter.vocab_size} tokens and {config.options.model} has {config.model.vocab_size}, "
            "and one of them has no tokenizer files to show that the rest is padding"
        )
    else:
        problem = None
    if problem:
        raise ConfigError(f"the draft model {config.speculative.name} {problem}")


def _first_difference(drafter: Tokenizer, target: Tokenizer) -> str | None:
    """One may have added tokens that the other lacks, since fine-tunes add and rename them. None may have moved."""
    drafter_ids, target_ids = drafter.hf.get_vocab(), target.hf.get_vocab()
    may_be_missing = {*drafter.hf.get_added_vocab(), *target.hf.get_added_vocab()}
    for token in drafter_ids | target_ids:
        ids = drafter_ids.get(token), target_ids.get(token)
        if ids[0] != ids[1] and not (None in ids and token in may_be_missing):
            own, targets = ("no token" if each is None else f"token {each}" for each in ids)
            return f"{token!r} is {own} in the drafter, and {targets} in the target"
    return None
