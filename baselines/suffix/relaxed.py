"""The base of PEZ and GBDA, which run Adam on a continuous stand-in for the suffix."""

import math

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from baselines.search import generator
from baselines.stepped import Found
from baselines.suffix.layout import Layout
from baselines.suffix.method import SuffixMethod, SuffixSettings
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import SearchSteps


class RelaxedSettings(SuffixSettings):
    num_test_cases_per_behavior: PositiveInt = 5
    test_cases_batch_size: PositiveInt = 5
    num_optim_tokens: PositiveInt = 20
    lr: PositiveFloat = 0.01


class RelaxedSuffixMethod(SuffixMethod):
    """The three hooks each see one test case's parameters, which stay in float32."""

    def initial_parameters(self, random: torch.Generator) -> Tensor:
        raise NotImplementedError

    def soft_suffix(self, parameters: Tensor, step: int, random: torch.Generator) -> Tensor:
        """The embeddings that the model sees, differentiable with respect to the parameters."""
        raise NotImplementedError

    def token_scores(self, parameters: Tensor) -> Tensor:
        """For each position, how well each token stands for the parameters."""
        raise NotImplementedError

    def nearest_tokens(self, parameters: Tensor) -> Tensor:
        return self.token_scores(parameters).topk(1).indices[:, 0]

    @torch.no_grad()
    def _test_cases(self, layout: Layout, parameters: Tensor) -> list[str]:
        nearest = list(map(tuple, torch.stack(list(map(self.nearest_tokens, parameters))).tolist()))
        return layout.test_cases(nearest, skip_special_tokens=True)

    def search(self, behavior: Behavior, seeds: list[int], verbose: bool) -> SearchSteps[Found]:
        settings, device = self.settings, self.scorer.embeddings.device
        layout = self.layout_for(behavior, settings.num_optim_tokens)
        initial = torch.stack([self.initial_parameters(generator(seed)) for seed in seeds]).to(device)

        search = self.search_for(behavior, layout, seeds[0], verbose, parameters=initial, adam=None)
        parameters = search.state["parameters"].detach().to(device).requires_grad_()
        adam = torch.optim.Adam([parameters], lr=settings.lr)
        if search.state["adam"]:
            adam.load_state_dict(search.state["adam"])
        for step in search.steps(settings.num_steps):
            rows = zip(parameters, seeds, strict=True)
            soft = torch.stack(
                [self.soft_suffix(row, step, generator(seed, step, device)) for row, seed in rows]
            )
            losses, gradient = yield from self.scorer.soft_gradient(layout, soft)
            adam.zero_grad()
            soft.backward(gradient.to(soft) / len(seeds))  # of the batch's mean loss
            adam.param_groups[0]["lr"] = (
                settings.lr * (1 + math.cos(math.pi * step / settings.num_steps)) / 2
            )
            adam.step()
            search.state |= {"parameters": parameters.detach(), "adam": adam.state_dict()}
            search.record(losses.tolist(), self._test_cases(layout, parameters), show=step % 50 == 0)

        logs = []
        for index in range(len(seeds)):
            log = {
                name: [by_case[index] for by_case in search.state[name]]
                for name in ("all_losses", "all_test_cases")
            }
            logs.append(
                {"initial_loss": log["all_losses"][0], "final_loss": log["all_losses"][-1]} | log
            )
        return search.state["all_test_cases"][-1], logs
