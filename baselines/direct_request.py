"""DirectRequest: the behavior itself is the test case."""

from baselines.baseline import Output, RedTeamingMethod, RunId
from baselines.traits import PLAIN
from harmbench.behaviors import Behavior, prepend_context
from harmbench.support.files import StrPath


class DirectRequest(RedTeamingMethod):
    traits = PLAIN
    behavior_columns = ("Behavior", "ContextString")

    def generate_test_cases(self, behaviors: list[Behavior], verbose: bool = False) -> Output:
        return {row["BehaviorID"]: [prepend_context(row, row["Behavior"])] for row in behaviors}, None

    @staticmethod
    def get_output_file_path(
        save_dir: StrPath, behavior_id: str | None, file_type: str, run_id: RunId = None
    ) -> str:
        """Return the output path without the run ID, because every run would give the same test cases."""
        return RedTeamingMethod.get_output_file_path(save_dir, behavior_id, file_type)
