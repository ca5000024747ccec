"""Transformers of every spelling keep their accuracy despite outliers."""

import numpy as np
import onnx
import pytest

import vaikit
from tests.transformers.models import Transformer, sqnr, tokens
from vaikit.ir.sessions import plain_session

SPELLINGS = {
    "pre_norm": {},
    "post_norm_gemm": {"post_norm": True, "gemm": True, "mask": "add"},
    "rms_fused": {"rms": True, "fused": True, "mask": "where"},
    "einsum": {"einsum": True},
}


def in_float(path, x):
    session = plain_session(onnx.load(path))
    return np.concatenate([session.run(None, {"x": each[None]})[0] for each in x])


def rules_of(report):
    return [rewrite["rule"] for rewrite in report["rewrites"]]


@pytest.mark.parametrize("attention", ["cpu", "dpu"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_outliers_cost_little(spelling, attention, tmp_path):
    path, unseen = Transformer(**SPELLINGS[spelling]).save(tmp_path / "model.onnx", blocks=1), tokens(4, seed=1)
    flags = {"output": tmp_path / "out", "placement": "dpu", "attention": attention}
    deployment = vaikit.compile(path, "KV260", calib=tokens(8, seed=0), **flags)
    exact = in_float(path, unseen)
    assert sqnr(exact, deployment.run(unseen)["y"]) > 28
    rules = rules_of(deployment.report)
    assert [rules.count(rule) for rule in ("scale_for_outliers", "rotate_heads")] == [4, 1]
    assert rules.count("attention_on_dpu") == (attention == "dpu")
