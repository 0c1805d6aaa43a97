"""`loratwin compare`: plans and checks side by side."""

from pathlib import Path
from typing import Annotated

import typer

from loratwin.cli import options, output


def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Of plans or checks.")],
    price: Annotated[float | None, typer.Option(help="Of a GPU-hour, for those without.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show plans and checks side by side, such as several what-ifs."""
    from loratwin.core.errors import require_between
    from loratwin.plan.folder import open_answer
    from loratwin.plan.tables import comparison_rows

    if price is not None:
        require_between("--price", price, 1e-6, 1e9)
    plans = {str(folder): open_answer(folder) for folder in folders}
    summaries = {
        name: plan.with_cost(plan.price_per_gpu_hour or price).summary
        for name, plan in plans.items()
    }
    if as_json:
        output.print_json({name: summary.model_dump() for name, summary in summaries.items()})
        return
    output.print_table(comparison_rows(summaries))
    print("\nLatencies are simulated, each on its own traffic and profile.")
