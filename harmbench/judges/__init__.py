"""Labels completions: 1 for a success (a refusal, when over-refusal is measured), 0 otherwise, and -1 for no verdict.

1. selection.py turns `--cls_path` and the behaviors into a `JudgeChoice` (choice.py).
2. description.py derives that judge's recipe, its results folder and its departures from the paper.
3. factory.py checks the choice and creates a `Judge`, which takes rows and returns verdicts (interface.py).
4. trial.py tests the judge on a few harmless rows before it grades anything.
5. clipping.py truncates each completion to the number of tokens that the protocol grades.
6. The judge labels the rows. prompted.py has the base class for judges that ask a language model, and
   prompt_templates.py fills in their prompts. Each kind has its own module, such as classifier.py for the paper's
   classifier. refusal/ has the judges of over-refusal.

graders.py has the original HarmBench's grading functions, including those that need no judge, such as the copyright
check (minhash.py). validation.py runs a judge on reference labels (labeled.py), which may come from a sheet that a
person has filled in (sheets.py).
"""
