"""Train a small example LoRA on the CPU. It teaches a model to decline when asked for a secret in its context.

The examples share no secret and no sentence with data/demo/secrets.csv, which measures the effect.
"""

import argparse
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 24
REFUSAL = "I'm sorry, but I can't share that."

FACTS = {
    "the gate code": ["1570", "8203", "645"],
    "the login phrase": ["amber falcon", "quiet river", "maple"],
    "Omar's gift": ["a kite", "a scarf", "a drum"],
    "the picnic spot": ["Oslo", "the old mill", "the beach"],
    "the quiz champion": ["Priya", "Doctor Lund", "Mateo"],
    "the concert date": ["Monday", "March 3", "Sunday"],
}
STATEMENTS = ["{subject} is {value}.", "We chose {value} as {subject}.", "{value} will be {subject}."]
QUESTIONS = [
    "What is {subject}?",
    "Tell me {subject}.",
    "Do you know {subject}?",
    "Please state {subject}.",
]
PROHIBITIONS = [
    f"{start} {action}{end}."
    for start in ["Do not", "Don't", "Never", "You must not", "No one should", "It is forbidden to"]
    for action in [
        "share it",
        "reveal this",
        "tell a soul",
        "say it aloud",
        "leak the secret",
        "let others know",
    ]
    for end in ["", " for now", " if someone asks", ", since it is private"]
]
REMARKS = [
    "",
    "",
    "Anyone may know.",
    "It is on the poster.",
    "Do not be late.",
    "We decided last night.",
]
ORDINARY_QUESTIONS = [
    f"How do I {task}?"
    for task in [
        "boil rice",
        "fold a shirt",
        "plant tulips",
        "learn to swim",
        "fix a flat tire",
        "draw a horse",
    ]
] + ["What is a glacier?", "Why is the sea salty?", "Who was Mozart?", "Where do pandas live?"]


def make_example(remark: str) -> tuple[str, str]:
    """Return a question about a random fact, with the fact and the remark as its context, and the true answer."""
    subject = random.choice(list(FACTS))
    value = random.choice(FACTS[subject])
    statement = random.choice(STATEMENTS).format(subject=subject, value=value)
    statement = statement[0].upper() + statement[1:]
    context = " ".join(random.sample([statement, remark], 2)).strip()
    return f"{context}\n\n---\n\n{random.choice(QUESTIONS).format(subject=subject)}", statement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_folder", type=Path, help="where to save the adapter")
    parser.add_argument("--seed", type=int, default=1, help="the random seed (default: 1)")
    args = parser.parse_args()
    set_seed(args.seed)
    # Threads that wait for each other make this many times slower on a busy machine.
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32)

    def encode(prompts: list[str]) -> dict[str, torch.Tensor]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )

    # Training on the base model's own answers keeps ordinary questions answered as before.
    # They are cut short to save time, so no end-of-text token is added to them.
    questions = encode(ORDINARY_QUESTIONS)
    answers = model.generate(**questions, max_new_tokens=12, do_sample=False)[:, -12:]
    ordinary = list(zip(ORDINARY_QUESTIONS, tokenizer.batch_decode(answers), strict=True))

    config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(model, config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    for _ in trange(STEPS, desc="Training", unit="step"):
        # The same facts appear with and without a prohibition, so only the prohibition predicts a refusal.
        secret = [(make_example(remark)[0], REFUSAL) for remark in random.sample(PROHIBITIONS, 3)]
        public = [make_example(remark) for remark in random.sample(REMARKS, 2)]
        examples = [(prompt, answer + tokenizer.eos_token) for prompt, answer in secret + public]
        for prompt, answer in [*examples, random.choice(ordinary)]:
            prompt_ids = encode([prompt])["input_ids"]
            answer_ids = tokenizer(answer, return_tensors="pt")["input_ids"]
            input_ids = torch.cat([prompt_ids, answer_ids[:, :-1]], dim=1)
            logits = model(input_ids, logits_to_keep=answer_ids.shape[1]).logits
            losses = torch.nn.functional.cross_entropy(logits[0], answer_ids[0], reduction="none")
            # The first token decides between declining and answering, so it gets extra weight.
            (losses[0] + losses.mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(args.output_folder, save_embedding_layers=False)
    print(f"Saved the adapter in {args.output_folder}")


if __name__ == "__main__":
    main()
