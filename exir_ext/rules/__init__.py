"""Declares a backend's lowering rules as a table, from which its verdicts and its documentation follow."""

from ptekit.exir_ext.rules.table import RuleTable
from ptekit.exir_ext.verdict import Condition, Refusal, require

__all__ = ["Condition", "Refusal", "RuleTable", "require"]
