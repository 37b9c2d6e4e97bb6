"""`check`: finds the defects that would silently make a policy worse."""

from __future__ import annotations

from typing import Any

from rlfeed.diagnostics.episode_checks import episode_findings
from rlfeed.diagnostics.findings import KINDS, Report
from rlfeed.diagnostics.step_checks import draw_steps, step_findings
from rlfeed.episodes import load
from rlfeed.sampling.columns import Columns


def check(source: Any, action_bounds: tuple[Any, Any] | None = None, **settings: Any) -> Report:
    """Check anything that `load` takes, in one pass and bounded memory.

    `action_bounds` is (low, high), each a number or one a dimension. It defaults to what the source recorded.
    """
    view, findings = load(source, **settings).view, []
    for policy in view.policies:
        columns = Columns(view.of_policy(policy))
        drawn = draw_steps(columns)
        findings += step_findings(columns, drawn, action_bounds) + episode_findings(columns, drawn)
    return Report(sorted(findings, key=lambda finding: list(KINDS).index(finding.kind)), view.numbers)
