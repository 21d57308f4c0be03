"""Counts the part of an attack's work that was of no use, such as an attacker's refusals. Waste lowers the ASR."""

# This maps each kind of waste to the number of wasted attempts and the number of all attempts.
Waste = dict[str, tuple[int, int]]

_DESCRIPTIONS = {
    "no_test_case": "the method made no test case for {} behaviors",
    "attacker_declined": "the attacker declined, wrote nothing or was blocked in {} replies",
    "attacker_unparsed": "the attacker gave no prompt that could be used in {} turns",
    "judge_no_verdict": "the search's judge gave no verdict in {} replies (see judge_max_n_tokens)",
    "topic_no_verdict": "the search's judge gave no verdict on the topic in {} replies (see judge_max_n_tokens)",
    "nothing_masked": "no word was masked, so the plain request was sent, for {} behaviors",
    "text_lost": "the image does not show the whole request for {} behaviors",
}
# With more waste than the first share, the attack is not comparable with the paper's. With more than the second, it
# has not really run.
NOTABLE_WASTE_SHARE = 0.1
SEVERE_WASTE_SHARE = 0.5


def describe_waste_above(share: float, waste: Waste) -> dict[str, str]:
    """Describe each kind of waste that affected more than `share` of the attempts. The keys are the kinds."""
    return {
        kind: _DESCRIPTIONS.get(kind, kind + ": {}").format(f"{wasted} of {attempts}")
        for kind, (wasted, attempts) in waste.items()
        if wasted > share * attempts
    }
