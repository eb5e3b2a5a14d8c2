"""The `launch bench all` command."""

from pathlib import Path
from typing import Annotated

import typer

from enfilade.launch.output import check_writable
from enfilade.launch.tools.bench.suite.figures import PARTS, Sizes
from enfilade.launch.tools.bench.suite.page import split_page, table, write_headline, write_page, write_plots
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError, EnfiladeError

_OUT = typer.Option(metavar="DIR", help="The folder for figures.json and the plots.")
_PAGE = typer.Option(metavar="FILE", help="A Markdown page whose figures are to be replaced.")
_HEADLINE = typer.Option(metavar="FILE", help="Another, for the main lines against vLLM and every line that is lost.")
_ONLY = typer.Option(
    metavar="PART,...",
    help=f"Keep the other parts' results in DIR. They are: {', '.join(PARTS)}. With `none`, only rewrite the pages.",
)


def bench_all(
    out: Annotated[Path, _OUT] = Path("figures"),
    page: Annotated[Path | None, _PAGE] = None,
    headline: Annotated[Path | None, _HEADLINE] = None,
    only: Annotated[str | None, _ONLY] = None,
) -> None:
    """Measure every figure of the performance page on one GPU, with random weights. It needs 80 GB and no network.

    If vLLM is installed, it is timed on the same work.
    """
    parts = _chosen_parts(only)
    for file in filter(None, (page, headline)):
        split_page(file)
        check_writable(file)

    import torch

    from enfilade.launch.tools.bench.suite.run import run_suite

    if set(parts) - {"pipeline"} and not torch.cuda.is_available():
        raise ConfigError("`launch bench all` needs a CUDA GPU, except for `--only pipeline` after `stages` has run")
    out.mkdir(parents=True, exist_ok=True)
    results, failed = run_suite(parts, out / "figures.json", Sizes())
    if text := table(results):
        print(text)
        plots = write_plots(results, out)
        if page:
            write_page(page, results, plots)
        if headline:
            write_headline(headline, results)
    elif not parts:
        raise ConfigError(f"{out} has no figures to show")
    if failed:
        raise EnfiladeError(f"these parts failed, and lack some or all of their new figures: {', '.join(failed)}")


def _chosen_parts(only: str | None) -> list[str]:
    if only is None:
        return list(PARTS)
    asked = [Checks(ConfigError).choice("--only", name.strip(), (*PARTS, "none")) for name in only.split(",")]
    return [name for name in PARTS if name in asked]
