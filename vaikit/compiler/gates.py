"""These conditions on a partition stop a compile."""

from vaikit.compiler.options import Options
from vaikit.errors import ModelError
from vaikit.records import PlacedSubgraph, Placement
from vaikit.report.causes import cpu_causes
from vaikit.report.figures import count, describe_share
from vaikit.runtime import printable

_MOST_CAUSES, _MOST_LAYERS = 8, 4


def require_dpu_work(subgraphs: tuple[PlacedSubgraph, ...], options: Options) -> None:
    if not options.allow_cpu_only and options.placement != "cpu" and not Placement.of(subgraphs).dpu_subgraphs:
        raise ModelError(
            f"Nothing in this model can run on the DPU.{_causes(subgraphs)}\n"
            "To make a deployment that runs on the CPU alone, compile with --allow-cpu-only."
        )


def require_placement(subgraphs: tuple[PlacedSubgraph, ...], options: Options) -> None:
    """Enforces --min-dpu-share and --max-dpu-subgraphs."""
    placement, misses = Placement.of(subgraphs), []
    if options.min_dpu_share is not None and placement.dpu_mac_share < options.min_dpu_share:
        misses.append(
            f"{describe_share(placement.dpu_mac_share)} of the MACs are on the DPU, which is less than "
            f"--min-dpu-share {options.min_dpu_share:g}."
        )
    if options.max_dpu_subgraphs is not None and placement.dpu_subgraphs > options.max_dpu_subgraphs:
        misses.append(
            f"The model has {count(placement.dpu_subgraphs, 'DPU subgraph')}, which is more than "
            f"--max-dpu-subgraphs {options.max_dpu_subgraphs}."
        )
    if misses:
        raise ModelError(" ".join(misses) + _causes(subgraphs))


def _causes(subgraphs: tuple[PlacedSubgraph, ...]) -> str:
    causes, lines = cpu_causes(subgraphs), []
    for cause in causes[:_MOST_CAUSES]:
        layers = ", ".join(cause.layers[:_MOST_LAYERS]) + (", ..." if len(cause.layers) > _MOST_LAYERS else "")
        lines.append("\n  " + printable(f"{cause.reason.cause} ({layers}): {cause.reason}"))
    if len(causes) > _MOST_CAUSES:
        lines.append(f"\n  `vaikit inspect` lists {count(len(causes) - _MOST_CAUSES, 'more cause')}.")
    return "".join(lines)
