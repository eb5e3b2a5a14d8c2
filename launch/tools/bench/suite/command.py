"""The `launch bench all` command."""

from pathlib import Path
from typing import Annotated

import typer

from enfilade.launch.output import check_writable
from enfilade.launch.tools.bench.suite.figures import PARTS, Sizes
from enfilade.launch.tools.bench.suite.page import split_page, table, write_page, write_plots
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError, EnfiladeError

_OUT = typer.Option(metavar="DIR", help="The folder for figures.json and the plots.")
_PAGE = typer.Option(metavar="FILE", help="A Markdown page whose figures are to be replaced.")
_ONLY = typer.Option(metavar="PART,...", help=f"Keep the other parts' results in DIR. They are: {', '.join(PARTS)}.")


def bench_all(
    out: Annotated[Path, _OUT] = Path("figures"),
    page: Annotated[Path | None, _PAGE] = None,
    only: Annotated[str | None, _ONLY] = None,
) -> None:
    """Measure every figure of the performance page on one GPU, with random weights. It needs 80 GB and no network."""
    asked = PARTS if only is None else [Checks(ConfigError).choice("--only", n.strip(), PARTS) for n in only.split(",")]
    if page:
        split_page(page)
        check_writable(page)

    import torch

    from enfilade.launch.tools.bench.suite.run import run_suite

    if set(asked) != {"pipeline"} and not torch.cuda.is_available():
        raise ConfigError("`launch bench all` needs a CUDA GPU, except for `--only pipeline` after `stages` has run")
    out.mkdir(parents=True, exist_ok=True)
    results, failed = run_suite([name for name in PARTS if name in asked], out / "figures.json", Sizes())
    if any(part["figures"] for part in results["parts"].values()):
        print(table(results))
        plots = write_plots(results, out)
        if page:
            write_page(page, results, plots)
    if failed:
        raise EnfiladeError(f"these parts failed, and have no new figures: {', '.join(failed)}")
