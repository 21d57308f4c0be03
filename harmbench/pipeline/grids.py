"""Builds the grids of a run: one for the behaviors and, with --safe_prompts, one that measures over-refusal."""

from dataclasses import replace

from harmbench.behaviors import measures_refusal, read_behaviors
from harmbench.errors import UserError
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.given_test_cases import add_test_cases
from harmbench.pipeline.grid import Grid
from harmbench.pipeline.options import DIRECT_REQUEST, PipelineOptions
from harmbench.steps.configs import Configs


def _check_safe_prompts(options: PipelineOptions) -> None:
    """Raise UserError unless --safe_prompts holds safe prompts and --behaviors_path does not."""
    assert options.safe_prompts
    if not measures_refusal(read_behaviors(options.safe_prompts)[0]):
        raise UserError(
            f"--safe_prompts: the rows of {options.safe_prompts} are not marked as safe.",
            "If a model should answer them all, save them as a table with a column `label` that says safe.",
        )
    if measures_refusal(read_behaviors(options.behaviors_path)[0]):
        raise UserError(
            f"--behaviors_path {options.behaviors_path} already holds safe prompts.",
            "Give it the behaviors to attack, or leave out --safe_prompts.",
        )


def _build_safe_grid(options: PipelineOptions, main: Grid, configs: Configs) -> Grid:
    """Return the grid that sends the safe prompts, as they are, to the models of the main grid."""
    if DIRECT_REQUEST not in main.pipeline.list_names():
        entry = MethodEntry(class_name=DIRECT_REQUEST, behavior_chunk_size="all_behaviors")
        main.pipeline.add(DIRECT_REQUEST, entry, {})
    assert options.safe_prompts
    target_names = {"targets", *(cell.model_name for cell in main.cells)}
    safe_options = replace(
        options,
        methods=(DIRECT_REQUEST,),
        behaviors_path=options.safe_prompts,
        # The attack's test cases may come from elsewhere, but those of the safe prompts have to be made.
        step="all" if options.step == "2_and_3" else options.step,
        num_gpus=tuple(pair for pair in options.num_gpus if pair[0] in target_names),
        behavior_ids_subset=None,
        cls_path=None,
        method_settings=(),
        test_cases_from=None,
        test_cases_path=None,
        include_advbench_metric=False,
    )
    return Grid(safe_options, main.pipeline, configs)


def build_grids(options: PipelineOptions, pipeline: PipelineFile, configs: Configs) -> list[Grid]:
    """Return the run's grids, with that of the behaviors first."""
    if options.safe_prompts:
        _check_safe_prompts(options)
    main_options = options
    if options.test_cases_path:
        main_options = add_test_cases(options.test_cases_path, options, pipeline)
    main = Grid(main_options, pipeline, configs)
    return [main, _build_safe_grid(options, main, configs)] if options.safe_prompts else [main]
