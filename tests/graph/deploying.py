"""Takes a model through the whole product, as a user does."""

import numpy as np

import vaikit


def deployed(model, folder, feeds, expected, arch="ZCU104", **options):
    """The report, having checked that the float model gives `expected` and that the machine code is exact."""
    deployment = vaikit.compile(model, arch, output=folder / "out", calib=feeds, **options)
    results = {on: vaikit.load(deployment.folder, on).run(feeds) for on in ("float", "reference", "sim")}
    for ours, theirs in zip(results["float"].values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max() + 1e-6, strict=True)
    np.testing.assert_equal(results["sim"], results["reference"])
    return deployment.report
