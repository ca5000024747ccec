"""vaikit beside AMD's Quark, on the same calibration data and held-out inputs: `python -m benchmarks.accuracy`."""

from dataclasses import dataclass

import click
import numpy as np

from benchmarks.accuracy.cases import NAMES, Case, prepare, run_quark
from benchmarks.accuracy.ours import gan_sqnr_db, outputs_of, quantized, sqnr_db
from benchmarks.accuracy.stopwatch import seconds_of
from tests.shared_data import SHARED
from vaikit.reference import QuantizedExecutor
from vaikit.runtime.sessions import open_session

_FINE_TUNING = ("XINT8_ADAROUND", "XINT8_ADAQUANT")


@dataclass(frozen=True)
class Score:
    sqnr_db: float
    top_1: float | None
    seconds: float


class Bench:
    """Scores outputs against onnxruntime's float ones, and prints a row for each."""

    def __init__(self, case: Case) -> None:
        self._case, self._data = case, dict(np.load(case.data))
        session = open_session(case.onnx.read_bytes(), optimize=False)
        name = session.get_inputs()[0].name
        self._exact = np.concatenate([session.run(None, {name: image[None]})[0] for image in self._data["inputs"]])
        self.float_top_1 = self._top_1(self._exact)
        _print_row(case.name, "float", "", _percent(self.float_top_1), "")

    def quark(self, setting: str, *, again: bool = False) -> Score:
        return self._score(f"Quark {setting}", *run_quark(self._case, setting, again=again))

    def vaikit(self, effort: str) -> Score:
        calibration, inputs = (self._data[name] for name in ("calibration", "inputs"))
        if self._case.source.suffix == ".h5":
            calibration, inputs = (np.moveaxis(images, 1, -1) for images in (calibration, inputs))
        models = []
        seconds = seconds_of(lambda: models.append(quantized(self._case.source, calibration, effort)))
        return self._score(f"vaikit {effort}", outputs_of(QuantizedExecutor(models[0]), inputs), seconds)

    def _top_1(self, outputs: np.ndarray) -> float | None:
        return 100 * float((outputs.argmax(1) == self._data["labels"]).mean()) if "labels" in self._data else None

    def _score(self, quantizer: str, outputs: np.ndarray, seconds: float) -> Score:
        score = Score(sqnr_db(self._exact, outputs), self._top_1(outputs), seconds)
        _print_row(self._case.name, quantizer, f"{score.sqnr_db:.1f}", _percent(score.top_1), f"{seconds:.1f}")
        return score


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.2f}"


def _print_row(model: str, quantizer: str, sqnr: str, top_1: str, seconds: str) -> None:
    print(f"{model:<18}{quantizer:<22}{sqnr:>9}{top_1:>9}{seconds:>9}", flush=True)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*NAMES, "gan_generator"]))
@click.option("--quick", is_flag=True, help="Leave out --effort high and Quark's fine-tuning, which are slow.")
@click.option("--cached", is_flag=True, help="Take Quark's XINT8 runs from the cache, as its fine-tuning always is.")
def main(names: tuple[str, ...], quick: bool, cached: bool) -> None:
    if not names and not SHARED.is_dir():
        print("wake_words and gan_generator are left out: the reference data in ../shared is absent.")
        names = tuple(name for name in NAMES if name != "wake_words")
    _print_row("model", "quantizer", "SQNR, dB", "top-1", "seconds")
    gains, times, drops = [], [], []
    for name in names or (*NAMES, "gan_generator"):
        if name == "gan_generator":
            for quantizer, sqnr in zip(("vai_q_tensorflow2", "vaikit default"), gan_sqnr_db(), strict=True):
                _print_row(name, quantizer, f"{sqnr:.1f}", "", "")
            continue
        bench = Bench(prepare(name))
        theirs, ours = bench.quark("XINT8", again=not cached), bench.vaikit("default")
        gains.append(ours.sqnr_db - theirs.sqnr_db)
        times.append(ours.seconds / theirs.seconds)
        if bench.float_top_1 is not None and ours.top_1 is not None:
            drops.append(bench.float_top_1 - ours.top_1)
        if not quick:
            for setting in _FINE_TUNING:
                bench.quark(setting)
            bench.vaikit("high")
    if gains:
        print(f"\nvaikit's default over XINT8: {np.mean(gains):+.1f} dB on average and {min(gains):+.1f} dB at least,")
        print(f"in at most {max(times):.2f} of its time.")
    if drops:
        print(f"Top-1 drops by at most {max(drops):.2f} points.")


if __name__ == "__main__":
    main()
