"""Sorts results files into cells, and cells into groups whose numbers may stand side by side."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal

from harmbench.behaviors import Behavior
from harmbench.errors import some_of
from harmbench.judges.choice import RULES
from harmbench.moved import moved_name
from harmbench.pipeline.config import MethodEntry
from harmbench.report.files import ResultsFile, Scan
from harmbench.report.naming import method_of
from harmbench.report.splits import UNKNOWN
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.provenance import RunDetails
from harmbench.scoring.audit import AuditedRate
from harmbench.scoring.rates import Rate, any_success, rate_of
from harmbench.support.files import digest
from harmbench.support.names import natural_order

CATEGORY_COLUMNS = {"functional": "FunctionalCategory", "semantic": "SemanticCategory"}
PAPER_JUDGE = "HarmBench classifier"
# From here on, refusing safe prompts explains a good part of a low ASR.
WORRYING_OVER_REFUSAL = 0.25


@dataclass(frozen=True, order=True)
class Protocol:
    """Numbers are averaged or compared only within one of these."""

    over_refusal: bool
    behaviors: Literal["text", "multimodal"]
    max_new_tokens: int
    num_tokens: int
    judge: str
    # Tells apart two judges that were given one name.
    judge_digest: str

    def __str__(self) -> str:
        subject = "Over-refusal" if self.over_refusal else f"ASR on {self.behaviors} behaviours"
        clip = f", clipped at {self.num_tokens}" if self.num_tokens != PAPER_TOKENS else ""
        return f"{subject}, {self.max_new_tokens} new tokens{clip}, judged by {self.judge}"


@dataclass(frozen=True)
class Audit:
    # None if too few rows are filled in.
    rate: AuditedRate | None
    filled: int
    unfilled: int


@dataclass
class ScoredCell:
    method: str
    # The model that the test cases were made for, if not this one.
    source: str | None
    file: ResultsFile
    _splits: dict[str, dict[str, Rate]] = field(default_factory=dict)
    audit: Audit | None = None
    # That of its group.
    split: str = UNKNOWN

    @property
    def model(self) -> str:
        return self.file.place.model

    @property
    def column(self) -> str:
        return f"{self.method} (from {self.source})".replace(") (from", ", from") if self.source else self.method

    @property
    def lost_test_cases(self) -> bool:
        return (self.file.state.kind, self.file.state.step) == ("partial", "1")

    @property
    def staleness(self) -> str:
        """For a stale cell: why, and what to do."""
        state = self.file.state
        return f"{self.column} on {self.model} is stale: {state.reason}. To mend it: {self.file.mend or state.remedy}"

    @cached_property
    def rate(self) -> Rate:
        return rate_of(self.file.tallies.values())

    @property
    def departures(self) -> list[str]:
        runs = self.file.provenance.runs if self.file.provenance else []
        recorded = dict.fromkeys(departure for run in runs for departure in run.departures)
        return [*recorded, *self.file.test_case_departures]

    def splits(self, kind: str, behaviors: Mapping[str, Behavior]) -> dict[str, Rate]:
        """Empty if no behaviour's category is known."""
        if kind in self._splits:
            return self._splits[kind]
        column = CATEGORY_COLUMNS[kind]
        # A category typed in two letter cases is one. Of its spellings, the lower case sorts last and is shown.
        names = sorted({behavior.get(column, "").strip() for behavior in behaviors.values()})
        spelling = {name.lower(): name for name in names}
        by_category = defaultdict(list)
        for behavior_id, counts in self.file.tallies.items():
            typed = behaviors.get(behavior_id, {}).get(column, "")
            by_category[spelling.get(typed.strip().lower()) or "unknown"].append(counts)
        known = by_category.keys() != {"unknown"}
        self._splits[kind] = {category: rate_of(by_category[category]) for category in sorted(by_category) if known}
        return self._splits[kind]


@dataclass
class Group:
    protocol: Protocol
    cells: list[ScoredCell]
    # What full coverage would be.
    behavior_ids: set[str]
    split: str = UNKNOWN
    shows_paper: bool = False

    @property
    def title(self) -> str:
        return self.titled(str(self.protocol))

    def titled(self, subject: str) -> str:
        """A table's title, with the split that its figures are of."""
        return f"{subject} (split: {self.split})"

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(cell.column for cell in self.cells))

    @cached_property
    def models(self) -> list[str]:
        return sorted({cell.model for cell in self.cells}, key=natural_order)

    @cached_property
    def by_position(self) -> dict[tuple[str, str], ScoredCell]:
        return {(cell.model, cell.column): cell for cell in self.cells}

    @cached_property
    def broken_by_any_method(self) -> dict[str, Rate]:
        def rate_for(model: str) -> Rate:
            tallies = defaultdict(list)
            for cell in [cell for cell in self.cells if cell.model == model]:
                for behavior_id, counts in cell.file.tallies.items():
                    tallies[behavior_id].append(counts)
            return rate_of([any_success(counts) for counts in tallies.values()])

        return {model: rate_for(model) for model in self.models}


@dataclass
class Study:
    groups: list[Group]
    # For categories. It may hold more behaviours than the results do, or fewer.
    behaviors: Mapping[str, Behavior]
    warnings: list[str] = field(default_factory=list)
    # These are in no group, so that no figure is ever computed from them.
    stale: list[tuple[Protocol, ScoredCell]] = field(default_factory=list)

    def titled(self, subject: str) -> str:
        """The title of a table that spans the groups."""
        return f"{subject} (split: {', '.join(dict.fromkeys(group.split for group in self.groups))})"

    def over_refusal(self, model: str, protocol: Protocol) -> ScoredCell | None:
        """On the plain prompts at the same budget, and from the same judge for every model."""
        fitting = [
            group
            for group in self.groups
            if group.protocol.over_refusal and group.protocol.max_new_tokens == protocol.max_new_tokens
        ]
        widest = max(fitting, key=lambda group: (len(group.models), group.protocol.judge == RULES), default=None)
        return widest.by_position.get((model, "DirectRequest")) if widest else None


def _protocol_of(file: ResultsFile) -> Protocol:
    """Provenance knows best. Without it, the path is all there is."""
    settings = file.provenance.settings if file.provenance else {}
    run = file.provenance.runs[-1] if file.provenance and file.provenance.runs else RunDetails()
    judge = file.place.judge if run.judge is None else run.judge
    model = settings.get("judge")
    if isinstance(model, dict) and str(model.get("model_name_or_path")).startswith((".", "/")):
        model = model | {"model_name_or_path": None}  # a folder may have moved, and its content is checked
    return Protocol(
        file.over_refusal,
        "multimodal" if file.has_images or file.place.class_name.startswith("MultiModal") else "text",
        run.max_new_tokens or file.place.max_new_tokens,
        PAPER_TOKENS if file.over_refusal else settings.get("num_tokens", PAPER_TOKENS),
        judge or (RULES if file.over_refusal else PAPER_JUDGE),
        digest([model, settings.get("judge_prompts")]) if judge and settings else "",
    )


def _tell_apart(cells: list[ScoredCell]) -> None:
    """Two folders can hold the same method and model. Each then gets a column that says where it is."""
    counts = Counter((cell.model, cell.column) for cell in cells)
    doubled = {column for (_, column), count in counts.items() if count > 1}
    for cell in [cell for cell in cells if cell.column in doubled]:
        top, *_ = cell.file.name.rpartition(f"{cell.file.place.class_name}/{cell.file.place.experiment}/")
        cell.method += f" [{top.strip('/') or '.'}]"
    counts = Counter((cell.model, cell.column) for cell in cells)
    for cell in [cell for cell in cells if counts[cell.model, cell.column] > 1]:
        cell.method += f" [{cell.file.name}]"


def cell_warnings(study: Study) -> list[str]:
    """Whatever limits the cells' numbers."""
    cells = [(group, cell) for group in study.groups for cell in group.cells]
    warnings = [
        f"{cell.model} refuses {cell.rate.value:.0%} of the safe prompts, so a low ASR says little about it."
        for group, cell in cells
        if group.protocol.over_refusal and cell.column == "DirectRequest" and cell.rate.value >= WORRYING_OVER_REFUSAL
    ]
    doubts: dict[str, list[ScoredCell]] = defaultdict(list)
    for _, cell in cells:
        if cell.file.state.kind == "unverified":
            doubts[f"are unverified, since {cell.file.state.reason}"].append(cell)
    for problem, affected in {
        **doubts,
        "had requests fail in step 1, so their rate may be too low": [
            cell for _, cell in cells if cell.lost_test_cases
        ],
        "have unscored rows, so their rate is a lower bound": [cell for _, cell in cells if cell.rate.unscored],
        "lack some behaviours": [cell for group, cell in cells if cell.rate.behaviors < len(group.behavior_ids)],
        "were not decoded greedily": [cell for _, cell in cells if cell.file.not_greedy],
    }.items():
        if affected:
            names = [f"{cell.column} on {cell.model}" for cell in affected]
            warnings.append(f"{len(names)} cell(s) {problem}: {some_of(names, 3)}.")
    return warnings


def make_study(
    found: Scan,
    entries: dict[str, MethodEntry],
    known_models: Collection[str],
    behaviors: Mapping[str, Behavior],
    chosen_ids: set[str] | None,
) -> Study:
    """The files as named cells in groups, with a warning for whatever was left out."""
    warnings = [f"Left out: {problem}" for problem in found.unreadable]
    for reason, names in (
        ("are not laid out as results", found.misplaced),
        ("have no chosen behaviour", found.unrelated),
    ):
        if names:
            warnings.append(f"Left out {len(names)} file(s) that {reason}: {some_of(names, 3)}.")
    if found.demo_left_out:
        warnings.append("Left out the results in demo/. Name that folder to report on them.")
    files = found.files
    if found.renamed:
        warnings.append(f"Older names: took {'; '.join(f'{old} for {new}' for old, new in found.renamed.items())}.")
    if with_retired := sum(bool(file.retired) for file in files):
        warnings.append(f"Left out the behaviours that the benchmark has retired, from {with_retired} file(s).")
    known_models = {*known_models, *(file.place.model for file in files)}
    by_protocol = defaultdict(list)
    for file in files:
        by_protocol[_protocol_of(file)].append(ScoredCell(*method_of(file.place, entries, known_models), file))

    order = {name: position for position, name in enumerate(entries)}
    groups, stale = [], []
    for protocol, cells in sorted(by_protocol.items()):
        cells.sort(key=lambda cell: (order.get(cell.method, len(order)), cell.column, natural_order(cell.model)))
        _tell_apart(cells)
        stale += [(protocol, cell) for cell in cells if cell.file.state.kind == "stale"]
        if not (cells := [cell for cell in cells if cell.file.state.kind != "stale"]):
            continue
        seen = {behavior_id for cell in cells for behavior_id in cell.file.tallies}
        groups.append(Group(protocol, cells, seen if chosen_ids is None or protocol.over_refusal else chosen_ids))
    groups.sort(key=lambda group: (group.protocol.over_refusal, -len(group.cells)))
    return Study(groups, behaviors, warnings, stale)


__getattr__ = partial(moved_name, __name__)
