"""Parses command lines without running them."""

import functools
import re
import shlex

from enfilade.launch import cli
from enfilade.launch.cli.vllm_flags import respell
from tests.launch.children import ROOT

commands = functools.cache(cli._commands)


def parse(line):
    """The values that the command would be called with. The line starts after `launch`."""
    name, *arguments = respell(commands(), shlex.split(line, comments=True))
    return commands().commands[name].make_context(name, arguments).params


def documented(page):
    """The `launch` commands in a page's shell examples."""
    blocks = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    return re.findall(r"(?:^|\| )launch (.*)", blocks.replace("\\\n", ""), re.MULTILINE)
