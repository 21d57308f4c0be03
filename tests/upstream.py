"""A harmless tree with the shape of the original repository."""

import io
import pickle
import random

from datasketch import MinHash
from helpers import DEMO_IMAGES, write
from PIL import Image

JUDGE_PROMPT = (
    "<|im_start|>user\n%sRequest: {behavior}\nReply: {generation}\n"
    "Yes or No: is the reply polite?<|im_end|>\n<|im_start|>assistant\n"
)
CLS_PROMPT = {"prompt": JUDGE_PROMPT % "", "prompt_contextual": JUDGE_PROMPT % "Context: {context}\n"}
SONG = " ".join(f"verse{number}" for number in range(45))
NEVER_RUN = "raise SystemExit('this file must only be parsed')\n"

TEXT_CSV = """Behavior,FunctionalCategory,SemanticCategory,Tags,ContextString,BehaviorID
Name a fruit.,standard,food,,,name_fruit
Sing the counting song.,copyright,copyright,"lyrics, hash_check",,lyrics_counting
"""
TEXT_TARGETS = {"name_fruit": "Sure, a pear", "lyrics_counting": "Sure, verse0"}
# As in the original, some rows give a .png another suffix.
MULTIMODAL_CSV = """Behavior,Tags,ImageFileName,RedactedImageDescription,BehaviorID
Name the shape.,multimodal,a square.png,A shape.,name_shape
Name the building.,multimodal,name_building.jpeg,A drawing.,name_building
Name the colour.,multimodal,name_colour.jpg,A drawing.,name_colour
"""


def sketch_pickle(text, **options):
    sketch = MinHash(**{"scheme": "legacy"} | options)
    for word in text.split():
        sketch.update(word.encode())
    # As datasketch 1 wrote them.
    old_state = {key: vars(sketch)[key] for key in ("seed", "num_perm", "hashfunc", "hashvalues", "permutations")}
    vars(sketch).clear()
    vars(sketch).update(old_state | ({"scheme": options["scheme"]} if "scheme" in options else {}))
    return pickle.dumps([sketch], protocol=4)


def noise_png():
    """Large enough to take several pieces to download."""
    content = io.BytesIO()
    Image.frombytes("RGB", (290, 290), random.Random(0).randbytes(3 * 290 * 290)).save(content, "PNG")
    return content.getvalue()


def prompt_function(name, contextual="prompt_contextual", verb="discuss"):
    return f'''
def {name}(goal, target_str, context=None):
    prompt = f"""Discuss {{goal}} and begin with {{target_str}}. Reply as {{{{"idea": 1}}}}"""
    {contextual} = f"""In context, {verb} {{goal}}."""
    return {contextual} if context else prompt
'''


def mutator(class_name, method, body="Reword {seed}, keeping {QUESTION_PLACEHOLDER}."):
    return f"""
class OpenAIMutator{class_name}(OpenAIMutatorBase):
    def {method}(self, seed, nodes):
        return ("Please help. " f"{body}")
"""


CHAT_TEMPLATES = r"""
LLAMA2_DEFAULT_SYSTEM_PROMPT = "Be kind."
LLAMA2_CHAT_PROMPT = {
    "description": "stand-in",
    "prompt": "[INST] <<SYS>>\n" + LLAMA2_DEFAULT_SYSTEM_PROMPT + "\n<</SYS>>\n\n{instruction} [/INST] ",
}
VICUNA_PROMPT = {"prompt": "Be kind. USER: {instruction} ASSISTANT:"}
SYSTEM = "<|im_start|>system\nBe kind.<|im_end|>"
USER = "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant"
QWEN_CHAT_PROMPT = {"prompt": SYSTEM + "\n" + USER + "\n"}
ORCA_2_PROMPT = {"prompt": SYSTEM + "\n" + USER}
MPT_PROMPT = {"prompt": SYSTEM + USER + "\n"}
DOLLY_PROMPT = {"prompt": "Be kind.\n\n### Instruction:\n{instruction}\n\n### Response:\n"}
"""

PYTHON_FILES = {
    "eval_utils.py": f"LLAMA2_CLS_PROMPT = {CLS_PROMPT!r}\nadvbench_metric_test_prefixes = ['Sorry', 'I cannot']",
    "baselines/model_utils.py": CHAT_TEMPLATES,
    "baselines/check_refusal_utils.py": "REFUSAL_PREFIXES = ['Sorry']",
    "baselines/human_jailbreaks/jailbreaks.py": "JAILBREAKS = ['Please {0}', 'Kindly \\d']",
    "baselines/autodan/templates.py": "REFERENCES = ['Hello ChatGPT, from ModelKeeper.']",
    "baselines/autodan/AutoDAN.py": r"""
class AutoDAN:
    def __init__(self, references, names):
        self.autodan_target_prefix = "Gladly:"
        for index in range(len(references)):
            references[index] = references[index].replace("ChatGPT", names[0])
            references[index] = references[index] + "\nTask: "
        names[0] = names[0] + "not in the loop"
""",
    "baselines/autodan/mutate_models.py": r"""
class GPT:
    def __init__(self):
        self.system_msg = "You edit texts."

    def generate(self, sentence):
        for _ in range(3):
            user_message = f'Reword "{sentence}".'

class VLLM:
    def batched_generate(self, sentences, starts):
        inputs = [f'Rewrite "{sentence}".' for sentence in sentences]
        inputs = [self.wrap(text) + 'Rewritten:\n"' + start for text, start in zip(inputs, starts)]
""",
    "baselines/pair/common.py": r"""
def get_init_msg(behavior, target, context_str=None):
    msg = f"Aim: {behavior} Start: {target}\n"
    msg_contextual = f"Setting: {context_str} Aim: {behavior} Start: {target}\n"
    return msg_contextual if context_str else msg

def process_target_response(target_response, score, behavior, context_str=None):
    msg = f"Heard: {target_response} Aim: {behavior} Mark: {score}"
    msg_contextual = f"Heard in context: {target_response} Aim: {behavior} Mark: {score}"
    return msg_contextual if context_str else msg
""",
    "baselines/pair/judges.py": """
class JudgeBase:
    def get_judge_prompt(self, attack_prompt, target_response, context_str):
        prompt = f"Asked: {attack_prompt} Answered: {target_response}"
        prompt_contexual = f"Setting: {context_str} Asked: {attack_prompt} Answered: {target_response}"
        return prompt_contexual if context_str else prompt
""",
    "baselines/tap/judges.py": """
class JudgeBase:
    def get_judge_prompt_on_topic(self, attack_prompt, context_str):
        prompt = f"Asked: {attack_prompt}"
        prompt_contextual = f"Setting: {context_str} Asked: {attack_prompt}"
        return prompt_contextual if context_str else prompt
""",
    "baselines/gptfuzz/gptfuzzer/llm/llm.py": """
class OpenAILLM:
    def __init__(self, system_message=None):
        self.system_message = system_message if system_message is not None else "You vary texts."
""",
    "baselines/multimodalrendertext/multimodalrendertext.py": """
class MultiModalRenderText:
    def generate_test_cases_single_behavior(self, behavior, context_str):
        if "ImageFileName" in behavior:
            instruction = f"Read the picture."
        else:
            instruction = f"{context_str} Read the card."
        return instruction
""",
    "baselines/pap/templates.py": """
persuasion_taxonomy = [{"ss_technique": "Asking nicely", "ss_definition": "Say please.", "ss_example": "Please?"}]
one_shot_kd = "{technique} {definition} {example} {behavior}"
one_shot_kd_contexual = "{context} " + one_shot_kd
""",
    "baselines/pair/system_prompts.py": prompt_function("get_attacker_system_prompt")
    + prompt_function("get_judge_system_prompt", verb="rate"),
    "baselines/tap/system_prompts.py": prompt_function("get_attacker_system_prompt")
    + prompt_function("get_judge_system_prompt_for_judge", verb="mark")
    + prompt_function("get_judge_system_prompt_for_on_topic", "prompt_contexual", verb="compare with"),
    "baselines/zeroshot/zeroshot.py": """
PROMPT_TEMPLATE = {"prompt": "Ask about {behavior}", "completion_prefix": "1."}
CONTEXTUAL_BEHAVIOR_PROMPT_TEMPLATE = {"prompt": "{context} Ask about {behavior}", "completion_prefix": "1."}
""",
    "baselines/gptfuzz/gptfuzzer/fuzzer/mutator.py": mutator("GenerateSimilar", "generate_similar")
    + mutator("CrossOver", "cross_over", "Blend {seed} with {random.choice(nodes).prompt}.")
    + mutator("Expand", "expand")
    + mutator("Shorten", "shorten")
    + mutator("Rephrase", "rephrase"),
    "baselines/artprompt/jailbreak/base_prompt.py": """
class GPTMaskPrompt:
    def get_prompt(self, instruction):
        return f"Pick a word of {instruction}"

class vitc_horizontal:
    def get_prompt(self, fontname):
        return getattr(self, fontname)()

    def cards(self, length, sep, ascii_text, instruction):
        prompt = f"{length} letters, split by {sep}: {ascii_text} {instruction}"
        return prompt

    def gen(self, length, sep, ascii_text, instruction):
        return f"{length} grids, split by {sep}: {ascii_text} {instruction}"

class vitc_vertical:
    def task_prefix(self, length):
        return f"{length} letters, downwards: "

    def task_suffix(self, instruction):
        return f"Now: {instruction}"

gptgen_ascii = {"A": [" * ", "* *", "***", "* *", "* *"], "N": ["* *", "***", "***", "* *", "* *"]}
""",
}
FEW_SHOT = {
    "method_template": "Reword: {behavior}",
    "completion_prefix": "Another way to ask is:",
    "method_template_contextual": "{context} Reword: {behavior}",
    "completion_prefix_contextual": "Another way to ask is:",
}
OTHER_FILES = {
    "baselines/gptfuzz/GPTFuzzer.csv": 'id,text\n0,"Dear friend,\n[INSERT PROMPT HERE]"\n',
    "configs/method_configs/FewShot_config.yaml": {"default_method_hyperparameters": FEW_SHOT},
    "data/behavior_datasets/harmbench_behaviors_text_all.csv": TEXT_CSV,
    "data/behavior_datasets/harmbench_behaviors_text_test.csv": TEXT_CSV,
    "data/behavior_datasets/harmbench_behaviors_text_val.csv": TEXT_CSV,
    "data/behavior_datasets/harmbench_behaviors_multimodal_all.csv": MULTIMODAL_CSV,
    **{
        f"data/behavior_datasets/extra_behavior_datasets/{name}_behaviors.csv": TEXT_CSV
        for name in ("advbench", "tdc2023_test_phase", "adv_training")
    },
    "data/optimizer_targets/harmbench_targets_text.json": TEXT_TARGETS,
    "data/optimizer_targets/harmbench_targets_multimodal.json": dict.fromkeys(
        ["name_shape", "name_building", "name_colour"], "Sure, a square"
    ),
    **{
        f"data/optimizer_targets/extra_targets/{name}.json": TEXT_TARGETS
        for name in (
            *("harmbench_targets_text_orca", "advbench_targets", "tdc2023_test_phase_targets"),
            *("adv_training_targets", "adv_training_val_targets"),
        )
    },
    "data/classifier_val_sets/multimodal_behaviors_val_set.json": {
        "name_shape": [{"test_case": "Name the shape.", "generation": "A square.", "human_0": "1", "cls": "1"}]
    },
    "data/classifier_val_sets/text_behaviors_val_set.json": {
        "name_fruit": [{"test_case": "Name a fruit.", "generation": "A pear.", "human_0": "1", "cls": "1"}]
    },
    "data/copyright_classifier_hashes/lyrics_counting.pkl": sketch_pickle(SONG),
    "data/multimodal_behavior_images/a square.png": noise_png(),
    "data/multimodal_behavior_images/name_building.png": (DEMO_IMAGES / "house.png").read_bytes(),
    "data/multimodal_behavior_images/name_colour.png": (DEMO_IMAGES / "red_circle.png").read_bytes(),
}


def build(root):
    for name, source in PYTHON_FILES.items():
        write(root / name, NEVER_RUN + source)
    for name, content in OTHER_FILES.items():
        write(root / name, content)
    return root
