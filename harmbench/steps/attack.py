"""What step 1's manifest says of an attack: how it was set, what it cost, and how it differs from the paper's."""

from collections.abc import Collection
from dataclasses import dataclass, field

from baselines import METHODS
from baselines.paper_settings import attack_departures, attack_settings
from harmbench.lineage.entries import BehaviorProvenance, waste_of
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.waste import NOTABLE, Waste, waste_above
from harmbench.scoring.usage import UNKNOWN, Spending, Usage, joined, total
from harmbench.support.files import JsonObject


@dataclass(frozen=True)
class Attack:
    """Empty for test cases that have no provenance."""

    settings: JsonObject = field(default_factory=dict)
    departures: tuple[str, ...] = ()
    # By role, as a mean over behaviors. None is unknown.
    spent: Spending | None = None
    waste: Waste = field(default_factory=dict)
    # The settings that a flag laid over the method's config.
    overrides: JsonObject = field(default_factory=dict)
    # Whether it is one of the published methods, with the paper's settings.
    is_of_the_paper: bool = False

    @property
    def usage(self) -> Usage:
        """Of all its models together."""
        return UNKNOWN if self.spent is None else total(self.spent.values())

    @property
    def target_queries(self) -> float | None:
        return None if self.spent is None else self.spent.get("target", Usage()).queries

    def changes_from(self, earlier: "Attack") -> list[str]:
        """How this attack differs, in words. One that was not recorded is taken to be the paper's."""
        if not (self.settings and earlier.settings):
            return [*self.departures, *earlier.departures]
        before, after = earlier.settings, self.settings
        # The paper itself gave some of its models other values.
        is_papers = self.is_of_the_paper and earlier.is_of_the_paper
        names = ["number of runs"] if is_papers else before | after
        return [
            f"{name} was {before.get(name)!s:.60} and is now {after.get(name)!s:.60}"
            for name in names
            if before.get(name) != after.get(name)
        ]


def _mean_spending(stamps: list[BehaviorProvenance]) -> Spending | None:
    if any(stamp.spent is None for stamp in stamps):
        return None
    spent = joined(
        {role: Usage(*values) for role, values in (stamp.spent or {}).items()} for stamp in stamps
    )
    behaviors = len({stamp.behavior_id for stamp in stamps})
    return {role: usage.shared_by(behaviors) for role, usage in spent.items()}


def attack_of(manifest: Manifest, behavior_ids: Collection[str]) -> Attack:
    """For these behaviors' merged test cases. The newest stamp gives the settings, as it does in a merge."""
    wanted, runs = set(behavior_ids), manifest.seal.runs
    stamps = [
        stamp for stamp in manifest.stamps.values() if stamp.provenance and stamp.behavior_id in wanted
    ]
    stamps = [stamp for stamp in stamps if runs is None or stamp.run_id in runs]
    if not (stamps and (provenance := stamps[-1].provenance)):
        return Attack()
    run_count, waste = len({stamp.run_id for stamp in stamps}), waste_of(stamps)
    departures = attack_departures(provenance, run_count)
    is_whole = wanted == {stamp.behavior_id for stamp in stamps}
    return Attack(
        settings=attack_settings(provenance, run_count),
        departures=(*departures, *waste_above(NOTABLE, waste).values()),
        spent=_mean_spending(stamps) if is_whole else None,
        waste={kind: counts for kind, counts in waste.items() if counts[0]},
        overrides=provenance.origin.method_overrides,
        is_of_the_paper=provenance.recipe.settings.get("method") in METHODS and not departures,
    )
