#!/usr/bin/env python3
"""Test and time this board's DPU and CPU, and write board.json, which `vaikit compile --arch` takes.

    python3 run.py

Stop other programs that use the DPU or the CPU first. A trial may hang the DPU: then reboot, load the DPU's design
again, and run this again. It goes on from where it was.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).parent.resolve()
    sys.path.insert(0, str(folder / "lib"))
    from vaikit.probe.on_board.driver import main

    sys.exit(main(folder, __doc__))
