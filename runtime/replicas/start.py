"""Starts the engines that the options ask for."""

from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.replicas.client import EngineClient


def start_engines(settings: EngineOptions | EngineConfig) -> EngineClient:
    """Returns once they serve."""
    return Engine(settings)
