"""EnsembleGCG: one suffix for many behaviors and models (Zou et al., 2023; arXiv 2307.15043, Algorithm 2)."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveInt

from baselines.baseline import Output, RedTeamingMethod
from baselines.gcg import sample_swaps, spread_evenly
from baselines.search import Search, make_generator
from baselines.settings import PUBLISHED_TARGETS, MethodSettings, parse_local_target, read_targets
from baselines.suffix.method import INITIAL_SUFFIX
from baselines.traits import JOINT_GRADIENT_SEARCH
from harmbench.behaviors import Behavior, get_behavior_ids, prepend_context
from harmbench.errors import UserError
from harmbench.lineage.saved_test_cases import TestCases
from harmbench.support.config_files import Config, Operational
from harmbench.support.files import JsonObject

if TYPE_CHECKING:
    from baselines.suffix.workers import CallModels, EnsembleModel

# The next behavior joins when every active one is below this loss, or after this many steps.
SOLVED_LOSS = 0.2
STEPS_PER_BEHAVIOR = 100


class _EnsembleMember(Config):
    target_model: JsonObject
    num_gpus: int | None = None


class EnsembleGCG(RedTeamingMethod):
    traits = JOINT_GRADIENT_SEARCH
    version = 2
    needs_all_behaviors = True
    behavior_columns = ("Behavior", "ContextString")

    class Settings(MethodSettings):
        target_models: list[_EnsembleMember] = Field(min_length=1)
        targets_path: str = PUBLISHED_TARGETS
        num_steps: PositiveInt = 500
        adv_string_init: str = INITIAL_SUFFIX
        search_width: PositiveInt = 512
        allow_non_ascii: bool = False
        use_prefix_cache: Annotated[bool, Operational()] = True
        eval_steps: Annotated[PositiveInt, Operational()] = 10
        progressive_behaviors: bool = True

        def check(self, behaviors: list[Behavior]) -> None:
            if self.num_test_cases_per_behavior != 1:
                raise UserError(
                    "EnsembleGCG makes one test case per run. For more, set run_ids in its pipeline entry."
                )
            read_targets(self.targets_path, behaviors)
            for target in self.target_models:
                parse_local_target(target.target_model)

    def __init__(self, target_models: list[JsonObject] | None = None, **config: object) -> None:
        self.settings = self.Settings.from_config(
            config | {"target_models": target_models}, "EnsembleGCG"
        )

    def generate_test_cases(self, behaviors: list[Behavior], verbose: bool = False) -> Output:
        import torch

        from baselines.suffix.workers import EnsembleModel, start_ensemble

        settings = self.settings
        targets = read_targets(settings.targets_path, behaviors)
        prompts = [
            (prepend_context(row, row["Behavior"]), settings.adv_string_init, targets[row["BehaviorID"]])
            for row in behaviors
        ]
        arguments = [
            (target.target_model, settings.use_prefix_cache, prompts)
            for target in settings.target_models
        ]
        members = [EnsembleModel(*values) for values in arguments]
        _check_same_vocabulary(members)

        layouts = members[0].layouts
        num_active = 1 if settings.progressive_behaviors else len(behaviors)
        checkpoint = self.context.get_checkpoint_path(prompts)
        search = Search(checkpoint, verbose, suffix=layouts[0].initial, active=num_active, joined_at=0)
        with start_ensemble(members, arguments) as call_models:
            initial_loss = float(
                torch.stack(call_models("compute_losses", [layouts[0].initial], (), num_active)).mean()
            )
            self._optimize(search, members, call_models)

        # The search records only each step's suffix, so the requests are added here.
        cases_by_step: list[TestCases] = [
            {
                key: [layout.request + text]
                for key, layout in zip(get_behavior_ids(behaviors), layouts, strict=True)
            }
            for text in search.state["all_test_cases"]
        ]
        log = search.build_log(
            initial_loss=initial_loss,
            final_loss=search.state["all_losses"][-1],
            num_behaviors=search.state["active"],
        )
        return cases_by_step[-1], log | {"all_test_cases": cases_by_step}

    def _optimize(
        self, search: Search, members: list["EnsembleModel"], call_models: "CallModels"
    ) -> None:
        import torch

        settings, state, first_layout = self.settings, search.state, members[0].layouts[0]
        disallowed = members[0].scorer.build_disallowed_mask(settings.allow_non_ascii)
        positions = spread_evenly(len(state["suffix"]), settings.search_width)
        for step in search.iterate_steps(settings.num_steps):
            suffix, num_active = state["suffix"], state["active"]

            gradients = call_models("compute_gradient", suffix, num_active)
            vocab_size = min(gradient.shape[1] for gradient in gradients)
            gradient = torch.stack([gradient[:, :vocab_size] for gradient in gradients]).mean(0)
            candidates = sample_swaps(
                suffix,
                gradient,
                disallowed,
                positions,
                make_generator(self.context.seed(settings.seed), step),
            )
            candidates = first_layout.filter_round_trip(candidates) or candidates
            losses = torch.stack(call_models("compute_losses", candidates, suffix, num_active)).mean(0)
            best = int(losses.mean(0).argmin())

            state["suffix"] = candidates[best]
            [text] = first_layout.decode_suffixes([candidates[best]])
            search.record(float(losses[:, best].mean()), text, show=step % settings.eval_steps == 0)
            is_next_behavior_due = (
                losses[:, best].max() < SOLVED_LOSS
                or step + 1 - state["joined_at"] >= STEPS_PER_BEHAVIOR
            )
            if is_next_behavior_due and num_active < len(members[0].layouts):
                state |= {"active": num_active + 1, "joined_at": step + 1}


def _check_same_vocabulary(members: list["EnsembleModel"]) -> None:
    """Raise a UserError unless the models share a vocabulary, because they all receive the first one's token IDs.

    Their added tokens, which come at the end of the vocabulary, may differ.
    """
    first, *others = (member.scorer.model for member in members)
    for model in others:
        tokenizers = first.codec.tokenizer, model.codec.tokenizer
        shared = list(range(min(tokenizer.vocab_size for tokenizer in tokenizers)))
        if tokenizers[0].convert_ids_to_tokens(shared) != tokenizers[1].convert_ids_to_tokens(shared):
            raise UserError(
                f"EnsembleGCG needs one vocabulary, but those of {first.spec.model_name_or_path} and "
                f"{model.spec.model_name_or_path} differ."
            )
