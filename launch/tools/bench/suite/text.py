"""A tokenizer for shapes that have none, so that loading it and making text are timed too."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_letters

from enfilade.launch.tools.bench.suite.figures import Model
from enfilade.runtime.loader.model_info import read_model_info


@contextmanager
def stand_in_tokenizer(model: Model) -> Iterator[str]:
    """The folder of a byte-level BPE as large as the model's vocabulary. Its words are runs of letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet, size = sorted(pre_tokenizers.ByteLevel.alphabet()), read_model_info(str(model.folder), None).vocab_size
    runs = chain.from_iterable(product(ascii_letters, repeat=length) for length in (2, 3, 4))
    words = ["".join(run) for run in islice(runs, max(size - len(alphabet), 0))]
    ids = {word: number for number, word in enumerate(alphabet + words)}
    tokenizer = Tokenizer(models.BPE(ids, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        Path(folder, "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
        yield folder
