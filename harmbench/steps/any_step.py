"""Maps each step to its options class and its script, for code that treats all four steps alike."""

from harmbench.runs.layout import Step
from harmbench.steps import (
    evaluate_completions,
    generate_completions,
    generate_test_cases,
    merge_test_cases,
)

StepOptions = (
    generate_test_cases.Options
    | merge_test_cases.Options
    | generate_completions.Options
    | evaluate_completions.Options
)

OPTIONS_BY_STEP: dict[Step, type[StepOptions]] = {
    Step.TEST_CASES: generate_test_cases.Options,
    Step.MERGE: merge_test_cases.Options,
    Step.COMPLETIONS: generate_completions.Options,
    Step.LABELS: evaluate_completions.Options,
}
SCRIPT_BY_STEP = {
    Step.TEST_CASES: "generate_test_cases",
    Step.MERGE: "merge_test_cases",
    Step.COMPLETIONS: "generate_completions",
    Step.LABELS: "evaluate_completions",
}
