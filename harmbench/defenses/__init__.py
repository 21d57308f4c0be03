"""Wraps a target model in defenses. A defense is itself a `Model`, so callers treat a defended model like any other.

1. stack.py takes a models.yaml entry, creates its model, and wraps it in the entry's `defenses`, the first outermost.
2. Each defense (interface.py) receives requests, may block or rewrite them, and passes the rest to the model inside.
3. The replies return through the same layers. A blocked request gets the status "blocked". If a defense fails, the
   status is "error", so that a failure never looks like safety.

Each request goes through the layers by itself, and batching.py joins the requests again for whatever runs locally.
The built-in defenses are in guard.py, perplexity.py, smoothllm.py and paraphrase.py. plain_calls.py converts test
cases to requests and replies to strings, for step 2 and for the original HarmBench's functions.
"""
