"""What a server serves, as one value. Every engine that is made from it has the same config, tokenizer and weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from enfilade.runtime.chat.tokenizer import Tokenizer, has_tokenizer, tokenizer_digests, tokenizer_folder
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.driver.same_weights import Reads
from enfilade.runtime.errors import CheckpointChanged
from enfilade.runtime.loader.hub import is_from_hub, locate


@dataclass(frozen=True)
class Identity:
    """It can be pickled, and holds on any machine that has the local folders at the same paths."""

    config: EngineConfig
    """It has config.json's content, and a hub model's folder is named after its commit."""
    tokenizer_folder: Path | None
    tokenizer_digests: Mapping[str, str]
    reads: Reads | None = None
    """The digests of the weights. Until an engine has loaded them, the files' stamps in `config` stand for them."""
    all_reduce_limits: Sequence[Sequence[int]] | None = None
    """Of each stage, once an engine has chosen them."""

    @classmethod
    def of(cls, settings: EngineOptions | EngineConfig) -> "Identity":
        """It reads no weights, so it holds only on this machine, and only while no file is written."""
        config = settings if isinstance(settings, EngineConfig) else resolve(settings)
        folder = tokenizer_folder(config)
        if not (config.options.tokenizer or has_tokenizer(folder)):
            return cls(config, None, {})
        return cls(config, folder, tokenizer_digests(folder, config.model.folder))

    @property
    def options(self) -> EngineOptions:
        return self.config.options

    def load_tokenizer(self) -> Tokenizer | None:
        if self.tokenizer_folder is None:
            return None
        options = self.options
        model = replace(self.config.model, folder=_here(options.model, self.config.model.folder))
        folder = _here(options.tokenizer or options.model, self.tokenizer_folder)
        tokenizer = Tokenizer(folder, model)
        found = tokenizer_digests(folder, model.folder)  # Afterwards, so that a change meanwhile shows too.
        for file in sorted({*found, *self.tokenizer_digests}):
            if found.get(file) != self.tokenizer_digests.get(file):
                raise CheckpointChanged(f"{folder / file} has changed since the engine started")
        return tokenizer


def _here(name: str, folder: Path) -> Path:
    """On another machine, a hub model has a folder of its own, at the same commit."""
    if is_from_hub(name, folder) and not (folder / "tokenizer_config.json").exists():
        return locate(name, folder.name, markers=["tokenizer_config.json"])
    return folder
