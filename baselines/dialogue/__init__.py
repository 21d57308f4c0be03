"""Holds the code shared by the methods that prompt models, such as PAIR, TAP, AutoDAN and PAP.

A method's settings assign a model to each role: attacker, target or judge. `texts.py` loads its prompts.
`method.py` gives each behavior a `Session` (`session.py`) and starts the method's search, which is a generator that
asks the session for each role's replies. `sender.py` passes on the requests of all the behaviors, and sends a repeated
greedy request only once. The session counts the cost of each reply and writes it to a journal, so that an interrupted
run resumes without repeating requests. Each search returns its test cases and their logs.

`refinement.py` and `refinement_settings.py` hold the attacker, target and judge loop of PAIR and TAP.
`scored_by_loss.py` ranks test cases by the target's loss for FewShot and AutoDAN.
"""
