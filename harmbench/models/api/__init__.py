"""Runs models that are served behind an API.

Requests come in through `base.ApiModel`, and replies come out.

1. `providers` looks the entry up in `catalog`, and finds its backend class and API key.
2. `dispatch` sends the requests concurrently and retries them, at the rate that `throttle` allows.
3. The provider's `*_backend` module builds each request body and parses the response.
4. If a call fails, `error_details` parses the error, and `errors` classifies it with the tables in `provider_codes`.
   If the model rejected a setting, `rejected_settings` decides how to change the request.
5. If a call succeeds, `truncation` detects a truncated prompt, `served_reasoning` separates the reasoning from the
   answer, and `replays` detects a cached copy of an earlier sample.
"""
