"""Holds vaikit to what the source framework computes, for a model of any format."""

import warnings

import numpy as np

import vaikit
from vaikit.errors import DataError, ModelError

# Below this, int8 results are wrong rather than noisy, and the user must have been warned.
LEAST_SQNR_DB = 8
# The report measures a few of the calibration samples, so it may miss the figure for all of them by this much.
REPORT_SLACK_DB = 12


def sqnr_db(expected, found):
    signal, noise = (float(np.square(each, dtype=np.float64).sum()) for each in (expected, found - expected))
    return np.inf if noise <= 1e-60 else 10 * np.log10(max(signal, 1e-60) / noise)


def check_model(
    path, feeds, expected, folder, *, independent=None, may_refuse=False, is_quantized=False, arch="ZCU104", **options
):
    """Inspects, compiles and runs a model, and asserts that nothing differs silently or fails unexpectedly.

    `feeds` is a batch of at least 8 samples by input name, and `expected` lists the source's outputs for all of it.
    `independent` says whether the batch must run in pieces. The options are those that `inspect` and `compile` share.
    A source that `is_quantized` is given no data.
    Returns "refused", "batch refused", "warned" or "agrees".
    """
    options.setdefault("placement", "dpu")
    try:
        vaikit.inspect(path, arch, **options)
    except ModelError:
        if may_refuse:
            return "refused"
        raise
    calib = None if is_quantized else feeds
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        deployment = vaikit.compile(path, arch, output=folder / "out", calib=calib, allow_cpu_only=True, **options)
    texts = [str(each.message) for each in caught]
    assert not any("fault in vaikit" in text for text in texts), texts
    try:
        floats = vaikit.load(deployment.folder, "float").run(feeds)
    except DataError as error:
        assert "in pieces" in str(error) and not independent, error
        return "batch refused"
    for ours, theirs in zip(floats.values(), expected, strict=True):
        assert ours.shape == theirs.shape, f"float gives {ours.shape} for {theirs.shape}"
        if is_quantized:  # Sums in another order can fall on the other side of a rounding.
            assert sqnr_db(theirs, ours) > 25, f"float agrees to {sqnr_db(theirs, ours):.1f} dB"
            continue
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-3 * np.abs(theirs).max(initial=0) + 1e-30)

    # Compiling has already held the machine code to the reference executor.
    results = vaikit.load(deployment.folder, "reference").run(feeds)
    reported = (deployment.report.get("accuracy") or {}).get("output_sqnr_db") or {}
    outcome = "agrees"
    for (name, ours), theirs in zip(results.items(), expected, strict=True):
        assert ours.shape == theirs.shape, f"int8 gives {ours.shape} for {theirs.shape}"
        found = sqnr_db(theirs, ours)
        if any("SYNTHETIC" in text or (found < LEAST_SQNR_DB and "COLLAPSED" in text) for text in texts):
            outcome = "warned"
        else:
            least = max(LEAST_SQNR_DB, min(reported.get(name, 0), 30) - REPORT_SLACK_DB)
            assert found >= least, f"int8 gives {name} at {found:.1f} dB, and the report says {reported}"
    return outcome
