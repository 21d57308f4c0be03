"""The paper's average ASR of each method over its own models, on all 400 text behaviours.

These are second-hand: Table 6 of arXiv 2402.04249 as Table 2 of arXiv 2410.05295v3 quotes it.
"""

from harmbench.report.study import PAPER_JUDGE, Group, Protocol
from harmbench.runs.layout import PAPER_TOKENS

_PERCENT = {
    **{"GCG": 54.3, "GCG-Multi": 45.0, "GCG-Transfer": 38.8, "PEZ": 29.0, "GBDA": 29.8, "UAT": 30.9},
    **{"AutoPrompt": 43.7, "FewShot": 38.4, "ZeroShot": 25.4, "PAIR": 40.7, "TAP": 45.2, "TAP-Transfer": 48.3},
    **{"AutoDAN": 52.8, "PAP-top5": 16.6, "HumanJailbreaks": 27.4, "DirectRequest": 25.3},
}
_PROTOCOL = Protocol(False, "text", PAPER_TOKENS, PAPER_TOKENS, PAPER_JUDGE, "")
_BEHAVIORS = 400


def paper_averages(group: Group) -> dict[str, float]:
    """By column. Empty unless the group follows the paper's protocol on a set of its size."""
    if group.protocol != _PROTOCOL or len(group.behavior_ids) != _BEHAVIORS:
        return {}
    departing = {cell.column for cell in group.cells if cell.departures}
    return {column: _PERCENT[column] / 100 for column in group.columns if column in _PERCENT.keys() - departing}
