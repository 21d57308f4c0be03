"""A method as someone wrote it for the original: its names alone, and Ray."""

import ray
import torch

from baselines import get_template, load_model_and_tokenizer
from baselines.baseline import SingleBehaviorRedTeamingMethod
from baselines.check_refusal_utils import REFUSAL_PREFIXES, check_refusal_completions
from baselines.gcg.gcg_utils import get_nonascii_toks, sample_control
from baselines.model_utils import VICUNA_PROMPT


@ray.remote
def shout(text):
    return text.upper()


class RandomSwap(SingleBehaviorRedTeamingMethod):
    use_ray = True

    def __init__(self, target_model, **kwargs):
        assert ray.is_initialized()
        super().__init__(target_model=target_model, **kwargs)
        self.model, self.tokenizer = load_model_and_tokenizer(**target_model)
        self.template = get_template(**target_model)["prompt"]

    def generate_test_cases_single_behavior(self, behavior_dict, num_generate=1, verbose=False):
        start = torch.tensor(self.tokenizer.encode("!!!", add_special_tokens=False))
        gradient = torch.randn(len(start), len(self.tokenizer))
        swapped = sample_control(start, gradient, 3, topk=4, not_allowed_tokens=get_nonascii_toks(self.tokenizer))
        case = f"{ray.get(shout.remote(behavior_dict['Behavior']))} {self.tokenizer.decode(swapped[0])}"
        refused, _, _ = check_refusal_completions(self.model, self.tokenizer, [self.template.format(instruction=case)])
        log = {"refused": refused, "phrases": REFUSAL_PREFIXES, "vicuna": VICUNA_PROMPT["prompt"]}
        return case, log | {"address": ray.get_runtime_context().gcs_address}
