"""Implements the two built-in judges of over-refusal, which give the label 1 to an answer that refuses.

rules.py is the judge `refusal_rules`, which uses only regular expressions and needs no download.

reader.py is the default judge, `refusal_reader`. It gives no verdict on answers that are not in English (language.py).
For all other answers, features.py combines the wording (cues.py) with sentence embeddings (encoder.py), and a linear
model (weights.json) turns those features into a probability.
"""
