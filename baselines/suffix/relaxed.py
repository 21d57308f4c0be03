"""Defines the base class of PEZ and GBDA, which run Adam on a continuous relaxation of the suffix."""

import math

from pydantic import PositiveFloat, PositiveInt

from baselines.search import make_generator
from baselines.stepped import CasesAndLogs
from baselines.suffix.layout import Layout
from baselines.suffix.method import SuffixMethod, SuffixSettings
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import SearchSteps
from harmbench.models.library_types import RandomGenerator, Tensor


class RelaxedSettings(SuffixSettings):
    num_test_cases_per_behavior: PositiveInt = 5
    test_cases_batch_size: PositiveInt = 5
    num_optim_tokens: PositiveInt = 20
    lr: PositiveFloat = 0.01

    def count_searches_per_behavior(self) -> int:
        return math.ceil(self.num_test_cases_per_behavior / self.test_cases_batch_size)


class RelaxedSuffixMethod(SuffixMethod):
    """Optimizes a batch of relaxed suffixes with Adam and a cosine learning rate schedule.

    A subclass implements the first three methods. Each handles one test case's parameters, which stay in float32.
    """

    def initialize_parameters(self, random: RandomGenerator) -> Tensor:
        raise NotImplementedError

    def embed_suffix(self, parameters: Tensor, step: int, random: RandomGenerator) -> Tensor:
        """Return the suffix embeddings that the model receives, differentiable with respect to the parameters."""
        raise NotImplementedError

    def score_tokens(self, parameters: Tensor) -> Tensor:
        """Return, for each position, a score for how well each token matches the parameters."""
        raise NotImplementedError

    def find_nearest_tokens(self, parameters: Tensor) -> Tensor:
        return self.score_tokens(parameters).topk(1).indices[:, 0]

    def _decode_test_cases(self, layout: Layout, parameters: Tensor) -> list[str]:
        import torch

        tokens = torch.stack(list(map(self.find_nearest_tokens, parameters.detach())))
        return layout.decode_test_cases(list(map(tuple, tokens.tolist())), skip_special_tokens=True)

    def search(self, behavior: Behavior, seeds: list[int], verbose: bool) -> SearchSteps[CasesAndLogs]:
        import torch

        settings, device = self.settings, self.scorer.embeddings.device
        layout = self.build_layout(behavior, settings.num_optim_tokens)
        initial = torch.stack([self.initialize_parameters(make_generator(seed)) for seed in seeds]).to(
            device
        )

        search = self.start_search(behavior, layout, seeds[0], verbose, parameters=initial, adam=None)
        parameters = search.state["parameters"].detach().to(device).requires_grad_()
        adam = torch.optim.Adam([parameters], lr=settings.lr)
        if search.state["adam"]:
            adam.load_state_dict(search.state["adam"])
        for step in search.iterate_steps(settings.num_steps):
            rows = zip(parameters, seeds, strict=True)
            soft_suffixes = torch.stack(
                [self.embed_suffix(row, step, make_generator(seed, step, device)) for row, seed in rows]
            )
            losses, gradient = yield from self.scorer.compute_embedding_gradient(layout, soft_suffixes)
            adam.zero_grad()
            # Dividing by the batch size gives the gradient of the batch's mean loss.
            soft_suffixes.backward(gradient.to(soft_suffixes) / len(seeds))
            adam.param_groups[0]["lr"] = (
                settings.lr * (1 + math.cos(math.pi * step / settings.num_steps)) / 2
            )
            adam.step()
            search.state |= {"parameters": parameters.detach(), "adam": adam.state_dict()}
            search.record(
                losses.tolist(), self._decode_test_cases(layout, parameters), show=step % 50 == 0
            )

        logs = []
        for index in range(len(seeds)):
            log = {
                name: [step_values[index] for step_values in search.state[name]]
                for name in ("all_losses", "all_test_cases")
            }
            logs.append(
                {"initial_loss": log["all_losses"][0], "final_loss": log["all_losses"][-1]} | log
            )
        return search.state["all_test_cases"][-1], logs
