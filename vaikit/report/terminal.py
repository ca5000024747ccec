"""Prints reports, evaluations and checks as summaries that fit on a screen."""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from vaikit.records import Accuracy, Check, Evaluation, LayerError, Note, PlacedSubgraph, Placement, Report, TensorInfo
from vaikit.report.causes import Cause, cpu_causes
from vaikit.report.figures import byte_size, count, decibels, describe_share, duration, some
from vaikit.report.names import short_names
from vaikit.report.verdict import flags_of, saving, time_shares, verdict_of
from vaikit.runtime import printable

_MOST_CAUSES, _MOST_NOTES, _MOST_LAYERS, _MOST_SUBGRAPHS = 3, 2, 5, 6
_LONGEST_NAME = 40
_PARTS_OF_A_RUN = {"dpu": "DPU", "calls": "calls", "conversions": "conversions", "cpu": "CPU"}

Line = str | Text
"""A plain string is made printable. A Text, which has styles, must be so already."""
Row = tuple[str, *tuple[Line, ...]]
"""A row is a label, and the lines that stand beside it."""


def print_summary(report: Report, files: Sequence[Row] = (), *, with_reasons: bool = False) -> None:
    """`with_reasons` spells out why nodes are on the CPU. Only a pipe, which no screen limits, then gets them all."""
    target, in_full = report.target, with_reasons and not Console().is_terminal
    board = f"{target.board}, " if target.board else ""
    _print((printable(report.name), "bold"), f" for {board}{target.name}, fingerprint {target.fingerprint}")
    _print_rows([*_summary_rows(report, with_reasons, in_full), *files])
    _print_notes(report.notes, None if in_full else _MOST_NOTES)


def print_evaluation(evaluation: Evaluation) -> None:
    _print_rows(_evaluation_rows(evaluation))
    _print_notes(evaluation.notes)


def print_checks(checks: Sequence[Check]) -> None:
    verdicts = {True: ("passed  ", "green"), False: ("FAILED  ", "bold red"), None: ("untested", "yellow")}
    for check in checks:
        _print(verdicts[check.passed], " ", (check.title, "bold"), f". {printable(check.detail)}")


def print_next(*command: object) -> None:
    _print("Next: ", (printable(shlex.join(map(str, command))), "bold"))


def _print(*parts: str | Text | tuple[str, str]) -> None:
    """Prints one line, which is never cut. A pair is a text and its style."""
    Console().print(Text.assemble(*parts), soft_wrap=True)


def _print_rows(rows: Iterable[Row]) -> None:
    """A terminal wraps a row's lines beside its label. A pipe gets each line whole."""
    console = Console()
    if not console.is_terminal:
        for label, *lines in rows:
            for index, line in enumerate(lines):
                _print(f"  {'' if index else label:<10} ", _as_text(line))
        return
    table = Table.grid(padding=(0, 1))
    table.add_column(style="dim", no_wrap=True, width=12)
    table.add_column(overflow="fold")
    for label, *lines in rows:
        table.add_row(Text(f"  {label}"), Group(*map(_as_text, lines)))
    console.print(table)


def _as_text(line: Line) -> Text:
    # A plain string would be read as markup.
    return Text(printable(line)) if isinstance(line, str) else line


def _print_notes(notes: Sequence[Note], most_infos: int | None = None) -> None:
    """Prints every warning, after the first few other notes."""
    infos = [note for note in notes if note.level == "info"]
    for note in infos[:most_infos]:
        _print(("Note: ", "cyan"), printable(note.text))
    if most_infos is not None and len(infos) > most_infos:
        _print(f"Note: the report has {len(infos) - most_infos} more notes.")
    for note in notes:
        if note.level == "warning":
            _print(("Warning: ", "bold yellow"), printable(note.text))


def _evaluation_rows(evaluation: Evaluation) -> Iterator[Row]:
    accuracy = evaluation.accuracy
    yield "Samples", f"{accuracy.samples:,}"
    for k, top in evaluation.top_k.items():
        exact, found = top.float_value or 0, top.int8_value
        yield f"Top-{k}", f"float {exact:.2%}, int8 {found:.2%} ({(found - exact) * 100:+.2f} points)"
    if evaluation.agreement is not None:
        yield "Agreement", f"int8 chooses the float model's class for {evaluation.agreement:.2%} of samples"
    yield from _task_rows(accuracy)
    if sqnr := accuracy.telling_sqnr_db:
        yield "SQNR", _worst_first(sqnr)
    if accuracy.layers:
        yield "Layers", f"compared on {count(evaluation.ranked_samples, 'sample')}"
        yield "Most harm", *_harms(accuracy.layers[:_MOST_LAYERS])


def _task_rows(accuracy: Accuracy) -> Iterator[Row]:
    for each in accuracy.metrics:
        if each.float_value is not None:
            exact, found = (value * (100 if each.is_share else 1) for value in (each.float_value, each.int8_value))
            form = ".1f" if each.is_share else ".4g"
            figures = f"float {exact:{form}}, int8 {found:{form}} ({found - exact:+{form}})"
            yield printable(each.name), f"{figures}, on {count(each.samples, 'sample')}"
    if shares := [each for each in accuracy.metrics if each.float_value is None]:
        figures = ", ".join(f"{each.name.replace('_', ' ')} {each.int8_value:.1%}" for each in shares)
        yield "Results", f"against float, on {count(shares[0].samples, 'sample')}: {figures}"
    if agreeing := [f"{_short(name)} {share:.0%}" for name, share in accuracy.output_agreement.items()]:
        yield "Agreement", f"of chosen or sorted outputs with float: {some(agreeing)}"


def _harms(layers: Sequence[LayerError]) -> Iterator[Line]:
    for layer in layers:
        names = some([_short(name) for name in layer.layers or (layer.node,)])
        figures = f"own SQNR {layer.own_sqnr_db:.1f} dB, {layer.clipped_share:.2%} clipped"
        yield Text.assemble((names, "bold"), f": {layer.harm_share:.0%} of the error ({figures})")
        yield f"  {layer.remedy}"


def _worst_first(sqnr_db: dict[str, float]) -> str:
    return some([f"{_short(name)} {decibels(sqnr_db[name])}" for name in sorted(sqnr_db, key=sqnr_db.__getitem__)])


def _summary_rows(report: Report, with_reasons: bool, in_full: bool) -> Iterator[Row]:
    yield "Model", f"{_tensors(report.inputs)} -> {_tensors(report.outputs)}"
    yield "Placement", f"{_placement(report.placement)}, {count(report.crossings, 'crossing')}"
    if len(report.subgraphs) <= _MOST_SUBGRAPHS:
        yield "Subgraphs", _chain(report.subgraphs)
    verdict = verdict_of(report)
    yield "Verdict", Text(verdict.headline, "bold")
    parts = [f"{_PARTS_OF_A_RUN[part.kind]} {duration(part.ms)}" for part in time_shares(report.estimate) if part.ms]
    yield "Estimate", *filter(None, (verdict.times, ", ".join(parts), " ".join(verdict.caveats)))
    if causes := cpu_causes(report.subgraphs):
        yield "On the CPU", *_causes(causes, with_reasons, None if in_full else _MOST_CAUSES)
    if gains := _gains(report):
        yield "Could gain", *gains
    if report.programs:
        cycles = f"{report.dpu_cycles:,} cycles at {report.target.clock_mhz} MHz"
        yield "DPU code", f"an estimated {cycles}, {byte_size(report.board_memory_bytes)} of DDR"
    if report.cpu_seconds:
        yield "CPU time", f"{duration(sum(report.cpu_seconds.values()) * 1000)}, measured on this host"
    if report.accuracy and (report.accuracy.output_sqnr_db or report.accuracy.layers):
        yield "Accuracy", _accuracy(report.accuracy)
        yield from _task_rows(report.accuracy)
    if report.approximation_sqnr_db:
        yield "Approx.", f"the inexact rewrites alone give an SQNR of: {_worst_first(report.approximation_sqnr_db)}"
    for label, passed in (("Verified", True), ("Unverified", None)):
        if titles := [check.title for check in report.checks if check.passed is passed]:
            yield label, "; ".join(title[0].lower() + title[1:] for title in titles)


def _gains(report: Report) -> list[str]:
    gains = {flags_of(change): [f"saves {saving(change)}"] for change in report.estimate.changes}
    gains.pop("--placement cpu", None)  # The verdict has said so.
    if report.with_approximate:
        gains.setdefault("--approximate", []).insert(0, _placement(report.with_approximate))
    return [f"with {flags}: {'; '.join(effects)}" for flags, effects in gains.items()]


def _placement(placement: Placement) -> str:
    return (
        f"{describe_share(placement.dpu_mac_share)} of MACs in {count(placement.dpu_subgraphs, 'DPU subgraph')}, "
        f"{count(placement.cpu_nodes, 'CPU node')}"
    )


def _chain(subgraphs: Sequence[PlacedSubgraph]) -> Text:
    parts = []
    for subgraph in subgraphs:
        calls = f", {subgraph.calls} calls" if subgraph.calls > 1 else ""
        colour = "green" if subgraph.device == "DPU" else "magenta"
        parts.append(Text.assemble((_short(subgraph.name), colour), f" ({count(len(subgraph.nodes), 'node')}{calls})"))
    return Text(" > ").join(parts)


def _causes(causes: Sequence[Cause], with_reasons: bool, most: int | None) -> Iterator[Line]:
    short = short_names((layer for cause in causes for layer in cause.layers), _LONGEST_NAME)
    for cause in causes[:most]:
        layers = [printable(short[layer]) for layer in cause.layers]
        names = layers[0] + f" +{len(layers) - 1:,}" * (len(layers) > 1) if most else some(layers)
        yield Text.assemble((printable(cause.reason.cause), "bold"), f": {names} ({duration(cause.ms)})")
        if with_reasons and not (most and cause.reason.is_benign):
            yield f"  {cause.reason}"
        elif cause.reason.flag:
            yield f"  {cause.reason.remedy}"
    if most and len(causes) > most:
        where = "with --html or --json, or in a pipe" if with_reasons else "in the report"
        yield f"and {count(len(causes) - most, 'more cause')} {where}"


def _accuracy(accuracy: Accuracy) -> str:
    data = count(accuracy.samples, "synthetic sample" if accuracy.synthetic else "calibration sample")
    if accuracy.measured_samples not in (None, accuracy.samples):
        data = f"{accuracy.measured_samples} of {data}"
    if sqnr := accuracy.telling_sqnr_db or ({} if accuracy.layers else accuracy.output_sqnr_db):
        return f"output SQNR against float, on {data}: {_worst_first(sqnr)}"
    worst = min(layer.sqnr_db for layer in accuracy.layers)
    return f"no output is real-valued and unsorted; the lowest SQNR of a DPU layer, on {data}: {decibels(worst)}"


def _tensors(tensors: Sequence[TensorInfo]) -> str:
    def shape(tensor: TensorInfo) -> str:
        return "?" if tensor.shape is None else ",".join("?" if size is None else str(size) for size in tensor.shape)

    return some([f"{_short(tensor.name)} [{shape(tensor)}]" for tensor in tensors])


def _short(name: str) -> str:
    return printable(short_names([name], _LONGEST_NAME)[name])
