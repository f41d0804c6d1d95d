"""`mixnms demo`."""

from pathlib import Path
from typing import Annotated

import typer

from mixnms.cli.common import print_tables


def run_demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The image file to write.")] = Path(
        "mixnms-demo.png"
    ),
) -> None:
    """Run NMS and mixnms on real candidates from the package, and draw both."""
    from mixnms import sample
    from mixnms.cli.demo_images import NOTES, build_table, draw_comparison, load_demo_images
    from mixnms.saving import write_atomically

    pairs = list(load_demo_images().values())
    with write_atomically(output, sample.DIRECTORY.iterdir()) as temporary_path:
        typer.echo("Merging. The first run on a machine compiles, which takes some seconds.")
        print_tables([build_table([image for pair in pairs for image in pair])], NOTES)
        draw_comparison(pairs).savefig(temporary_path, dpi=110)
    typer.echo(f"Saved {output}")
