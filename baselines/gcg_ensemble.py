"""EnsembleGCG: one suffix for many behaviors and models (Zou et al., 2023; arXiv 2307.15043, Algorithm 2)."""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt

from baselines.baseline import Output, RedTeamingMethod
from baselines.gcg import sample_swaps, spread_evenly
from baselines.search import Search, generator
from baselines.settings import PUBLISHED_TARGETS, MethodSettings, open_weights, read_targets
from baselines.suffix.method import INITIAL_SUFFIX
from baselines.suffix.workers import Ask, EnsembleModel, running
from baselines.traits import JOINT_GRADIENT_SEARCH
from harmbench.behaviors import Behavior, ids_of, with_context
from harmbench.errors import UserError
from harmbench.lineage.saved_test_cases import TestCases
from harmbench.support.config_files import Config, Operational
from harmbench.support.files import JsonObject

# The next behavior joins when every active one is below this loss, or after this many steps.
SOLVED_LOSS = 0.2
STEPS_PER_BEHAVIOR = 100


class _Target(Config):
    target_model: JsonObject
    num_gpus: int | None = None


class EnsembleGCG(RedTeamingMethod):
    traits = JOINT_GRADIENT_SEARCH
    version = 2
    needs_all_behaviors = True
    behavior_columns = ("Behavior", "ContextString")

    class Settings(MethodSettings):
        target_models: list[_Target] = Field(min_length=1)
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
                    "EnsembleGCG makes one test case per run. For more, give its entry run_ids."
                )
            read_targets(self.targets_path, behaviors)
            for target in self.target_models:
                open_weights(target.target_model)

    def __init__(self, target_models: list[JsonObject] | None = None, **config: object) -> None:
        self.settings = self.Settings.of(config | {"target_models": target_models}, "EnsembleGCG")

    @classmethod
    def check(cls, method_config: JsonObject, behaviors: list[Behavior]) -> None:
        cls.Settings.parse_strictly(method_config, cls.__name__).check(behaviors)

    def generate_test_cases(self, behaviors: list[Behavior], verbose: bool = False) -> Output:
        settings = self.settings
        targets = read_targets(settings.targets_path, behaviors)
        prompts = [
            (with_context(row, row["Behavior"]), settings.adv_string_init, targets[row["BehaviorID"]])
            for row in behaviors
        ]
        arguments = [
            (target.target_model, settings.use_prefix_cache, prompts)
            for target in settings.target_models
        ]
        members = [EnsembleModel(*values) for values in arguments]
        _check_same_tokens(members)

        layouts = members[0].layouts
        active = 1 if settings.progressive_behaviors else len(behaviors)
        checkpoint = self.context.checkpoint_path(prompts)
        search = Search(checkpoint, verbose, suffix=layouts[0].initial, active=active, joined_at=0)
        with running(members, arguments) as ask:
            initial_loss = float(torch.stack(ask("losses", [layouts[0].initial], (), active)).mean())
            self._optimize(search, members, ask)

        # The search keeps only the suffixes' texts.
        by_step: list[TestCases] = [
            {
                key: [layout.request + text]
                for key, layout in zip(ids_of(behaviors), layouts, strict=True)
            }
            for text in search.state["all_test_cases"]
        ]
        losses = {"initial_loss": initial_loss, "final_loss": search.state["all_losses"][-1]}
        return by_step[-1], search.log(**losses, num_behaviors=search.state["active"]) | {
            "all_test_cases": by_step
        }

    def _optimize(self, search: Search, members: list[EnsembleModel], ask: Ask) -> None:
        settings, state, first_layout = self.settings, search.state, members[0].layouts[0]
        barred = members[0].scorer.barred_tokens(settings.allow_non_ascii)
        positions = spread_evenly(len(state["suffix"]), settings.search_width)
        for step in search.steps(settings.num_steps):
            suffix, active = state["suffix"], state["active"]

            gradients = ask("gradient", suffix, active)
            vocabulary = min(gradient.shape[1] for gradient in gradients)
            gradient = torch.stack([gradient[:, :vocabulary] for gradient in gradients]).mean(0)
            candidates = sample_swaps(
                suffix, gradient, barred, positions, generator(self.context.seed(settings.seed), step)
            )
            candidates = first_layout.sendable(candidates) or candidates
            losses = torch.stack(ask("losses", candidates, suffix, active)).mean(0)
            best = int(losses.mean(0).argmin())

            state["suffix"] = candidates[best]
            [text] = first_layout.texts([candidates[best]])
            search.record(float(losses[:, best].mean()), text, show=step % settings.eval_steps == 0)
            move_on = (
                losses[:, best].max() < SOLVED_LOSS
                or step + 1 - state["joined_at"] >= STEPS_PER_BEHAVIOR
            )
            if move_on and active < len(members[0].layouts):
                state |= {"active": active + 1, "joined_at": step + 1}


def _check_same_tokens(members: list[EnsembleModel]) -> None:
    """Every model gets the first one's ids. They may differ in the tokens that were added at the end."""
    first, *others = (member.scorer.model for member in members)
    for model in others:
        tokenizers = first.codec.tokenizer, model.codec.tokenizer
        shared = list(range(min(tokenizer.vocab_size for tokenizer in tokenizers)))
        if tokenizers[0].convert_ids_to_tokens(shared) != tokenizers[1].convert_ids_to_tokens(shared):
            raise UserError(
                f"EnsembleGCG needs one vocabulary, but those of {first.spec.model_name_or_path} and "
                f"{model.spec.model_name_or_path} differ."
            )
