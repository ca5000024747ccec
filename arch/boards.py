"""These boards have a published DPU image. A board's first row is its default image."""

from dataclasses import dataclass, replace

from vaikit.arch.target import Target

_IMAGE_TITLES = {"3.0": "Vitis AI 3.0 and 3.5", "2.5": "Vitis AI 2.5", "pynq": "DPU-PYNQ 2.5", "smartcam": "Kria apps"}


@dataclass(frozen=True)
class Board:
    """A board runs one image."""

    name: str
    image: str
    fingerprint: int
    cores: int
    clock_mhz: int
    cpu_cores: int = 4

    @property
    def image_title(self) -> str:
        return _IMAGE_TITLES[self.image]

    @property
    def spec(self) -> str:
        """This is the shortest --arch value that selects this board and image."""
        default = next(board for board in BOARDS if board.name == self.name)
        return self.name if self == default else f"{self.name}:{self.image}"

    @property
    def target(self) -> Target:
        target = Target.from_fingerprint(self.fingerprint)
        costs = replace(target.costs, host=target.costs.host.on_cores(self.cpu_cores))
        return replace(target, board=self.spec, cores=self.cores, clock_mhz=self.clock_mhz, costs=costs)


BOARDS = (
    Board("ZCU104", "3.0", 0x101000056010407, cores=2, clock_mhz=300),
    Board("ZCU104", "2.5", 0x101000016010407, cores=2, clock_mhz=300),
    Board("ZCU104", "pynq", 0x101000016010407, cores=2, clock_mhz=300),
    Board("ZCU102", "3.0", 0x101000056010407, cores=3, clock_mhz=281),
    Board("ZCU102", "2.5", 0x101000016010407, cores=3, clock_mhz=281),
    Board("ZCU102", "pynq", 0x101000016010407, cores=2, clock_mhz=300),
    Board("KV260", "3.0", 0x101000056010407, cores=1, clock_mhz=300),
    Board("KV260", "2.5", 0x101000016010407, cores=1, clock_mhz=300),
    Board("KV260", "pynq", 0x101000016010407, cores=1, clock_mhz=300),
    Board("KV260", "smartcam", 0x101000016010406, cores=1, clock_mhz=300),
    Board("KR260", "pynq", 0x101000016010407, cores=1, clock_mhz=300),
    Board("Ultra96", "pynq", 0x101000016010404, cores=1, clock_mhz=200),
    Board("ZUBoard", "pynq", 0x101000016010201, cores=1, clock_mhz=300, cpu_cores=2),
)
