"""`foreknow inspect`."""

import json
from typing import Annotated

from typer import Argument

from foreknow.cli.options import JsonOption


def inspect(
    path: Annotated[str, Argument(help="Probe file, directory or hf:// URI, or a model with bundled probes.")],
    as_json: JsonOption = False,
) -> None:
    """Show a probe's metadata and held-out metrics."""
    from foreknow.cli.describe import format_probe, format_verdicts
    from foreknow.probe.sources.loader import load_source_or_bundled_model

    probes = load_source_or_bundled_model(path)
    if as_json:
        print(json.dumps({probe.name: probe.header.model_dump(mode="json") for probe in probes}, indent=2))
    else:
        print("\n\n".join(map(format_probe, probes)))
        if len(probes) > 1:
            print(f"\n{format_verdicts(probes)}")
