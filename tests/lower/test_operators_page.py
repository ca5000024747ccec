"""The rules, the constraints, their tests and their page keep in step."""

from pathlib import Path

from tests.lower.operators_page import PAGE, all_rules, page, quantized_source_rules
from vaikit.constraints.standard import REWRITABLE
from vaikit.ir.matching import VIEWS
from vaikit.transforms import lowering


def test_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `python -m tests.lower.operators_page`"


def test_every_operator_with_a_dpu_form_has_a_rule():
    assert {op for rule in lowering.RULES for op in rule.ops} == set(REWRITABLE) - set(VIEWS)


def test_every_rule_has_a_test_that_names_it():
    tests = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parents[1].glob("*/test_*.py"))
    rules = set(all_rules()).difference(quantized_source_rules())
    assert [rule.name for rule in rules if f'"{rule.name}"' not in tests] == []
