"""Layer indices and pass counts, including for looped models, which run their layers several times."""

from collections.abc import Sequence

from foreknow.core.features import ActivationSite, LayerIndex
from foreknow.errors import ForeknowError


def list_layer_indices(sites: Sequence[ActivationSite], loop: int | None = None) -> list[LayerIndex]:
    """List the (layer, loop) of every decoder block's output, in execution order.

    Args:
        loop: A zero-based pass. If given, only its layers are listed.

    Raises:
        ForeknowError: The model has no pass `loop`.
    """
    layer_indices = list(dict.fromkeys((site.layer, site.loop) for site in sites if site.layer))
    if loop is None:
        return layer_indices
    pass_count = count_passes(sites)
    if loop >= pass_count:
        frequency = f"{pass_count} times" if pass_count > 1 else "once"
        raise ForeknowError(f"--read-pass {loop + 1} is out of range: this model runs its layers {frequency}")
    # A layer that runs only once, after the loop, belongs to no pass.
    last_looped_position = max(
        (position for position, (_, layer_loop) in enumerate(layer_indices) if layer_loop), default=len(layer_indices)
    )
    looped_indices = layer_indices[: last_looped_position + 1]
    return [(layer, layer_loop) for layer, layer_loop in looped_indices if layer_loop == loop]


def count_passes(sites: Sequence[ActivationSite]) -> int:
    """Count how many times the model runs its layers: 1 unless it is looped."""
    return 1 + max(site.loop for site in sites)
