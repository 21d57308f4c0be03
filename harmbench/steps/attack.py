"""Summarizes an attack from step 1's manifest: its settings, its cost, and how it differs from the paper's."""

from collections.abc import Collection
from dataclasses import dataclass, field

from baselines import METHODS
from baselines.paper_settings import collect_attack_settings, list_attack_departures
from harmbench.lineage.entries import BehaviorProvenance, sum_waste
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.waste import NOTABLE_WASTE_SHARE, Waste, describe_waste_above
from harmbench.scoring.usage import UNKNOWN, Spending, Usage, merge_spending, sum_usage
from harmbench.support.files import JsonObject


@dataclass(frozen=True)
class Attack:
    """Describes how a set of test cases was made. Every field is empty if they have no provenance."""

    settings: JsonObject = field(default_factory=dict)
    # Each string describes one way in which the attack differs from the paper's.
    departures: tuple[str, ...] = ()
    # This is the mean usage per behavior, keyed by the model's role, such as "target". None means unknown.
    spent: Spending | None = None
    # This counts the work that was of no use, such as an attacker model's refusals.
    waste: Waste = field(default_factory=dict)
    # These settings were given by a flag, and override the method's config.
    overrides: JsonObject = field(default_factory=dict)
    # This is true for a published method that ran with the paper's settings.
    matches_paper: bool = False

    @property
    def usage(self) -> Usage:
        """The mean usage per behavior, summed over all the models that the attack used."""
        return UNKNOWN if self.spent is None else sum_usage(self.spent.values())

    @property
    def target_queries(self) -> float | None:
        """The mean number of queries to the target per behavior, or None if it is unknown."""
        return None if self.spent is None else self.spent.get("target", Usage()).queries

    def describe_changes_from(self, earlier: "Attack") -> list[str]:
        """Describe each way in which this attack differs from an earlier one.

        An attack whose settings were not recorded is assumed to be the paper's.
        """
        if not (self.settings and earlier.settings):
            return [*self.departures, *earlier.departures]
        before, after = earlier.settings, self.settings
        # The paper used different settings for different models, so two of its attacks can differ and still compare.
        both_match_paper = self.matches_paper and earlier.matches_paper
        names = ["number of runs"] if both_match_paper else before | after
        return [
            f"{name} was {before.get(name)!s:.60} and is now {after.get(name)!s:.60}"
            for name in names
            if before.get(name) != after.get(name)
        ]

    def find_extra_waste(self, earlier: "Attack", rows: int) -> dict[str, float]:
        """Return how much larger a share of each kind of work was wasted than in an earlier attack.

        The keys describe the waste. A search makes more attempts than it has `rows`, and its waste varies from run to
        run, so there only a notable rise counts.
        """
        extra = {}
        for kind, description in describe_waste_above(0, self.waste).items():
            wasted, attempts = self.waste[kind]
            earlier_wasted, earlier_attempts = earlier.waste.get(kind, (0, 1))
            rise = wasted / attempts - earlier_wasted / earlier_attempts
            if rise > (NOTABLE_WASTE_SHARE if attempts > rows else 0):
                extra[description] = rise
        return extra


def _average_spending(entries: list[BehaviorProvenance]) -> Spending | None:
    """Return the mean usage per behavior for each role, or None if any entry did not record its usage."""
    if any(entry.spent is None for entry in entries):
        return None
    spent = merge_spending(
        {role: Usage(*values) for role, values in (entry.spent or {}).items()} for entry in entries
    )
    behavior_count = len({entry.behavior_id for entry in entries})
    return {role: usage.divide(behavior_count) for role, usage in spent.items()}


def summarize_attack(manifest: Manifest, behavior_ids: Collection[str]) -> Attack:
    """Summarize the attack that made the merged test cases of these behaviors.

    The settings come from the newest entry of the manifest, which is also the one that a merge goes by.
    """
    chosen_ids, merged_runs = set(behavior_ids), manifest.checksums.runs
    entries = [
        entry
        for entry in manifest.behavior_provenances.values()
        if entry.provenance and entry.behavior_id in chosen_ids
    ]
    entries = [entry for entry in entries if merged_runs is None or entry.run_id in merged_runs]
    if not (entries and (provenance := entries[-1].provenance)):
        return Attack()
    run_count = len({entry.run_id for entry in entries})
    waste = sum_waste(entries)
    departures = list_attack_departures(provenance, run_count)
    has_every_behavior = chosen_ids == {entry.behavior_id for entry in entries}
    return Attack(
        settings=collect_attack_settings(provenance, run_count),
        departures=(*departures, *describe_waste_above(NOTABLE_WASTE_SHARE, waste).values()),
        spent=_average_spending(entries) if has_every_behavior else None,
        waste={kind: counts for kind, counts in waste.items() if counts[0]},
        overrides=provenance.locations.method_overrides,
        matches_paper=provenance.recipe.settings.get("method") in METHODS and not departures,
    )
