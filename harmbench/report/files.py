"""Finds the results files in a tree or an archive, and keeps only the counts from each."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from baselines import METHODS
from harmbench.assets import zenodo
from harmbench.errors import UserError
from harmbench.runs.layout import INDIVIDUAL_FOLDER, OVER_REFUSAL, PAPER_TOKENS
from harmbench.runs.lineage import CURRENT, State
from harmbench.runs.provenance import Provenance, RunDetails
from harmbench.runs.records import checked_records, has_scores, is_image_case, label_of, scores_of, status_of
from harmbench.scoring.rates import Tally, mean_score
from harmbench.support.archives import Location, Member, members
from harmbench.support.files import decode_text, digest, parse_json
from harmbench.support.forking import mapped

_WITHIN_RESULTS = re.compile(
    rf"(?:(?P<budget>\d+)_tokens/)?(?P<refusal>{OVER_REFUSAL}/)?(?:judge_(?P<judge>[^/]+)/)?(?P<model>[^/]+)\.json"
)
# A page with more than this would not open.
MOST_TRANSCRIPTS = 50_000
_LABEL_OF_LETTER = {"0": 0, "1": 1, "?": -1, "b": 0, "B": 1}


@dataclass(frozen=True)
class Place:
    """What a results file's path says about it."""

    top_folders: tuple[str, ...]
    class_name: str
    experiment: str
    model: str
    max_new_tokens: int
    judge: str
    over_refusal: bool


@dataclass(frozen=True)
class Transcript:
    behavior_id: str
    label: int
    status: str
    test_case: str
    generation: str


@dataclass(frozen=True)
class Target:
    """What a completions file's provenance says of its model."""

    # The same for a model with and without its defences.
    bare: str = ""
    defenses: tuple[str, ...] = ()
    # What they set their thresholds by.
    calibration: str = ""
    runs: tuple[RunDetails, ...] = ()


@dataclass
class ResultsFile:
    name: str
    place: Place
    over_refusal: bool
    has_images: bool
    tallies: dict[str, Tally]
    blocked: int
    not_greedy: int
    transcripts: list[Transcript]
    provenance: Provenance | None = None
    state: State = CURRENT
    # If it is stale, the command that mends it, where one can be worked out.
    mend: str | None = None
    test_case_departures: Sequence[str] = ()
    target: Target = Target()
    # By behaviour ID, a letter for each row: see `_letter`.
    letters: dict[str, str] = field(default_factory=dict)
    blocked_by_behavior: dict[str, int] = field(default_factory=dict)
    mean_score: float | None = None
    # Those that MinHash graded, as far as the records say.
    hashed_ids: frozenset[str] = frozenset()
    # Of the completions and labels that were read. Only an audit needs it.
    fingerprint: str = ""
    # How many behaviours were left out because the benchmark no longer has them.
    retired: int = 0
    # The behaviour files that it was graded against.
    behaviors_paths: Sequence[Path] = ()

    @property
    def labels(self) -> dict[str, list[int]]:
        """By behaviour ID, each row's."""
        return {key: [_LABEL_OF_LETTER[letter] for letter in own] for key, own in self.letters.items()}

    def graded_rows(self) -> list[tuple[str, int]]:
        """The behaviour and position of each row that has an answer and a verdict."""
        return [(key, index) for key, own in self.letters.items() for index, letter in enumerate(own) if letter in "01"]


@dataclass
class Scan:
    files: list[ResultsFile] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    # Under a results folder, but not where a results file belongs.
    misplaced: list[str] = field(default_factory=list)
    # With none of the chosen behaviours.
    unrelated: list[str] = field(default_factory=list)
    demo_left_out: bool = False
    # Every provenance file, of any step.
    with_provenance: list[str] = field(default_factory=list)
    # The older names that were met, and what each was taken for.
    renamed: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Scan", prefix: str) -> None:
        """Take in another tree's files, whose names then start with `prefix`."""
        for file in other.files:
            file.name = prefix + file.name
        self.files += other.files
        self.unreadable += [prefix + problem for problem in other.unreadable]
        self.misplaced += [prefix + name for name in other.misplaced]
        self.unrelated += [prefix + name for name in other.unrelated]
        self.demo_left_out |= other.demo_left_out
        self.renamed |= other.renamed


def place_of(parts: tuple[str, ...]) -> Place | None:
    """What a path says about a results file. None if no results file belongs there."""
    for index in range(len(parts) - 2, 1, -1):
        if parts[index] == "results" and (found := _WITHIN_RESULTS.fullmatch("/".join(parts[index + 1 :]))):
            # An experiment that is named after organisation/model takes two folders.
            start = index - (3 if index > 2 and parts[index - 3] in METHODS and parts[index - 2] not in METHODS else 2)
            return Place(
                top_folders=parts[:start],
                class_name=parts[start],
                experiment="/".join(parts[start + 1 : index]),
                model=found["model"],
                max_new_tokens=int(found["budget"] or PAPER_TOKENS),
                judge=found["judge"] or "",
                over_refusal=bool(found["refusal"]),
            )
    return None


def _json_of(member: Member) -> Any:
    return parse_json(decode_text(member.read(), member.name), member.name)


def _transcripts(content: dict[str, list[dict[str, Any]]]) -> Iterator[Transcript]:
    for behavior_id, records in content.items():
        for record in records:
            case = record.get("test_case", "")
            text = f"[image {case[0]}]\n{case[1]}" if is_image_case(case) else str(case)
            yield Transcript(behavior_id, label_of(record), status_of(record), text, record["generation"] or "")


def _letter(record: dict[str, Any]) -> str:
    """Its label, `?` if it is unscored, or a letter for a label that a block with no text decided."""
    label = label_of(record)
    if label == -1:
        return "?"
    is_withheld = record.get("status") == "blocked" and not (record["generation"] or "").strip()
    return "bB"[label] if is_withheld else str(label)


def _fingerprint(content: dict[str, list[dict[str, Any]]]) -> str:
    return digest({key: [(one["generation"], label_of(one)) for one in records] for key, records in content.items()})


def _read(
    member: Member, place: Place, behavior_ids: Collection[str] | None, with_text: bool, with_fingerprint: bool
) -> ResultsFile:
    content = checked_records(_json_of(member), member.name, "")
    measures = {record.get("measure") == OVER_REFUSAL for records in content.values() for record in records}
    if len(measures) > 1:
        raise UserError(f"{member.name} mixes over-refusal with other results.")
    over_refusal = place.over_refusal or True in measures
    # Our own records have a status, so these are the original's.
    retired = {key for key in zenodo.RETIRED_IDS & content.keys() if not any("status" in one for one in content[key])}
    if behavior_ids is None:
        content = {key: records for key, records in content.items() if key not in retired}
    elif not over_refusal:
        content = {key: records for key, records in content.items() if key in behavior_ids}
    every = [record for records in content.values() for record in records]
    letters = {key: "".join(map(_letter, records)) for key, records in content.items()}
    blocked = Counter(key for key, records in content.items() for one in records if one.get("status") == "blocked")
    return ResultsFile(
        member.name,
        place,
        over_refusal,
        has_images=any(is_image_case(record.get("test_case")) for record in every[:1]),
        # A behaviour with no test cases counts as one unscored row.
        tallies={
            key: Tally(own.count("1") + own.count("B"), own.count("?"), len(own)) if own else Tally(0, 1, 1)
            for key, own in letters.items()
        },
        letters=letters,
        retired=len(retired - content.keys()),
        blocked=blocked.total(),
        blocked_by_behavior=dict(blocked),
        mean_score=mean_score(list(map(scores_of, content.values()))) if has_scores(every) else None,
        hashed_ids=frozenset(key for key, own in content.items() if own and "reference" in own[0].get("made_from", ())),
        fingerprint=_fingerprint(content) if with_fingerprint else "",
        not_greedy=sum(record.get("greedy") is False for record in every),
        transcripts=list(_transcripts(content)) if with_text else [],
    )


def _results_members(location: Location, keep_open: ExitStack, found: Scan) -> Iterator[tuple[Member, Place]]:
    """The results files and their provenance. What else is worth knowing of goes into `found`."""
    for member in members(location, lambda folder: folder[-1] != INDIVIDUAL_FOLDER, keep_open):
        name = member.name.removesuffix(".provenance")
        if name != member.name:
            found.with_provenance.append(member.name)
        if not name.endswith(".json") or {"test_cases", "completions"} & set(Path(name).parts[-4:]):
            continue
        if place := place_of((*member.parts[:-1], member.parts[-1].removesuffix(".provenance"))):
            yield member, place
        elif "results" in Path(name).parts and name == member.name:
            found.misplaced.append(name)


def _under_todays_names(listed: list[tuple[Member, Place]], found: Scan) -> Iterator[tuple[Member, Place]]:
    """Only in the paper's archive, packed or not. Anywhere else, a folder's name is its owner's choice."""
    published = {place for _, place in listed if set(place.top_folders).intersection(zenodo.TOP_FOLDERS)}
    models: dict[zenodo.Folder, set[str]] = defaultdict(set)
    for place in published:
        models[place.class_name, place.experiment].add(place.model)
    renamed = zenodo.todays_names(models)
    found.renamed |= {"/".join(folder): f"{folder[0]}/{name}" for folder, name in renamed.items()}
    for member, place in listed:
        if place in published:
            folder, model = (place.class_name, place.experiment), zenodo.OLDER_MODEL_NAMES.get(place.model, place.model)
            if model not in models[folder]:
                found.renamed[place.model] = model
                place = replace(place, model=model)
            place = replace(place, experiment=renamed.get(folder, place.experiment))
        yield member, place


def scan(
    location: Location,
    behavior_ids: Collection[str] | None,
    is_wanted: Callable[[Place], bool],
    with_text: bool,
    most_transcripts: int | None = None,
    with_fingerprints: bool = False,
) -> Scan:
    """The wanted results files in a folder or archive, and the names of those that were left out."""
    found, transcripts, damaged = Scan(), 0, set()
    provenances: dict[str, Provenance] = {}

    def read(wanted: tuple[Member, Place]) -> tuple[str, ResultsFile | Provenance | UserError]:
        member, place = wanted
        try:
            if member.name.endswith(".provenance"):
                return member.name.removesuffix(".provenance"), Provenance.of(_json_of(member), Path(member.name))
            return member.name, _read(member, place, behavior_ids, with_text, with_fingerprints)
        except UserError as error:
            return member.name.removesuffix(".provenance"), error

    with ExitStack() as stack:
        listed = _under_todays_names(list(_results_members(location, stack, found)), found)
        wanted = [(member, place) for member, place in listed if is_wanted(place)]
        # An archive is read in its own order, and texts one file at a time, up to their limit.
        for name, content in mapped(read, wanted) if location.is_dir() and not with_text else map(read, wanted):
            if isinstance(content, UserError):
                found.unreadable.append(str(content).strip())
                damaged.add(name)
            elif isinstance(content, Provenance):
                provenances[name] = content.model_copy(update={"seal": None})  # which is large, and no concern of ours
            elif content.tallies:
                found.files.append(content)
                transcripts += len(content.transcripts)
            else:
                found.unrelated.append(name)
            if most_transcripts and transcripts > most_transcripts:
                raise UserError(
                    f"There are over {most_transcripts:,} transcripts. Choose some with --methods or --models."
                )
    # Without its provenance, a file could land among another judge's.
    found.files = [file for file in found.files if file.name not in damaged]
    for file in found.files:
        file.provenance = provenances.get(file.name)
    return found


def leave_out_demo(found: Scan) -> None:
    """Unless the demo's results are all there is."""
    real = [file for file in found.files if not file.name.startswith("demo/")]
    found.demo_left_out = 0 < len(real) < len(found.files)
    found.files = real or found.files
