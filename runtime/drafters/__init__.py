"""The drafters, by the `method` of a speculative config. A method may also be a class of your own, as module:name."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.config import SpeculativeConfig
from enfilade.runtime.drafters.base import Drafter
from enfilade.runtime.drafters.ngram import NgramDrafter
from enfilade.runtime.drafters.script import ScriptDrafter
from enfilade.runtime.errors import ConfigError

DRAFTERS: dict[str, type[Drafter]] = {"ngram": NgramDrafter, "script": ScriptDrafter}
MAX_DRAFTS = 16
_check = Checks(ConfigError)


def drafter_class(method: Any) -> type[Drafter]:
    if not (isinstance(method, str) and ":" in method):
        return DRAFTERS[_check.choice("speculative_config's method", method, DRAFTERS)]
    try:
        found = pkgutil.resolve_name(method)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"the drafter {method} cannot be imported: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Drafter)):
        raise ConfigError(f"{method} is not a Drafter class")
    return found


def parse_speculative_config(raw: Any) -> SpeculativeConfig | None:
    if raw is None:
        return None
    assert isinstance(raw, Mapping)
    settings = dict(raw)
    method = settings.pop("method", None)
    drafter = drafter_class(method)
    _check.known("speculative_config key", settings, ("num_speculative_tokens", *drafter.settings))
    count = _check.integer("num_speculative_tokens", settings.pop("num_speculative_tokens", 4), 1, MAX_DRAFTS)
    return SpeculativeConfig(method, count, settings)
