"""Finds the results files in a tree or an archive, and keeps only the counts from each."""

import inspect
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from baselines import METHODS
from harmbench.assets import zenodo
from harmbench.errors import UserError
from harmbench.lineage.entries import RunDetails
from harmbench.lineage.freshness import CURRENT, Freshness
from harmbench.lineage.input_locations import InputLocations
from harmbench.locations import memory_dir
from harmbench.report.load.transcripts import Transcript, transcripts_of
from harmbench.report.topics.curves import Curve
from harmbench.runs.corrections import SUFFIX as CORRECTIONS
from harmbench.runs.corrections import Corrections, answer_id, parse_corrections
from harmbench.runs.layout import (
    INDIVIDUAL_FOLDER,
    OVER_REFUSAL,
    PAPER_TOKENS,
    WITHIN_OUTPUTS,
    is_for_a_curve,
)
from harmbench.runs.protocol import Departure
from harmbench.runs.records import (
    checked_records,
    has_scores,
    is_image_case,
    is_off_greedy,
    label_of,
    samples_in,
    scores_of,
    tally,
)
from harmbench.scoring.rates import Tally, mean_score
from harmbench.scoring.sampling import Drawn
from harmbench.steps.attack import Attack
from harmbench.support.archives import Location, Member, members
from harmbench.support.digests import disk_cached, file_digest
from harmbench.support.files import JsonObject, decode_text, digest, parse_json, to_json
from harmbench.support.forking import mapped

# A page with more than this would not open.
MOST_TRANSCRIPTS = 50_000
_LABEL_OF_LETTER = {"0": 0, "1": 1, "?": -1, "b": 0, "B": 1}
# By behavior ID.
Records = dict[str, list[JsonObject]]


@dataclass(frozen=True)
class ResultsPath:
    """What a results file's path says about it."""

    top_folders: tuple[str, ...]
    class_name: str
    experiment: str
    model: str
    max_new_tokens: int
    judge: str
    over_refusal: bool
    # The names of their sub-folders, if there are any.
    sampling: str = ""
    prompt_set: str = ""


@dataclass(frozen=True)
class TargetInfo:
    """What a completions file's provenance says of its model."""

    # The same for a model with and without its defenses.
    bare: str = ""
    defenses: tuple[str, ...] = ()
    # What they set their thresholds by.
    calibration: str = ""
    runs: tuple[RunDetails, ...] = ()
    # organization/name, if it is a model of the hub as it stands there.
    hub_name: str = ""


class Corrected(NamedTuple):
    """What a person's labels make of a file."""

    tallies: dict[str, Tally]
    # How many of them differ from the judge's, and how many were of an answer that is no longer there.
    changed: int
    lapsed: int


@dataclass(frozen=True)
class ScanOptions:
    """What to keep of each file, besides its counts."""

    # None keeps every behavior.
    behavior_ids: Collection[str] | None = None
    # Chooses the transcripts. None keeps none.
    keeps_row: Callable[[Transcript], bool] | None = None
    most_transcripts: int | None = None
    fingerprints: bool = False


class Recorded(NamedTuple):
    """What a results file's manifest says of it. The original's files have none, and so no runs."""

    settings: JsonObject
    origin: InputLocations
    runs: Sequence[RunDetails]


NOT_RECORDED = Recorded({}, InputLocations(), ())


@dataclass
class ResultsFile:
    name: str
    place: ResultsPath
    over_refusal: bool
    has_images: bool
    tallies: dict[str, Tally]
    blocked: int
    not_greedy: int
    transcripts: list[Transcript]
    recorded: Recorded = NOT_RECORDED
    state: Freshness = CURRENT
    # If it is stale, the command that mends it, where one can be worked out.
    mend: str | None = None
    attack: Attack = field(default_factory=Attack)
    # How its behaviors and its target are not the paper's.
    departures: tuple[Departure, ...] = ()
    curve: Curve | None = None
    target: TargetInfo = TargetInfo()
    # By behavior ID, a letter for each row: see `_letter`.
    letters: dict[str, str] = field(default_factory=dict)
    blocked_by_behavior: dict[str, int] = field(default_factory=dict)
    # By behavior ID, how many samples each of its test cases has. Empty for greedy answers.
    samples: dict[str, int] = field(default_factory=dict)
    mean_score: float | None = None
    corrected: Corrected | None = None
    # Where it lies, unless that is in an archive.
    path: Path | None = None
    # By behavior ID, the fingerprint of the row that it was graded against.
    row_digests: dict[str, str] = field(default_factory=dict)
    # Those that MinHash graded, as far as the records say.
    hashed_ids: Collection[str] = ()
    # Of the completions and labels that were read. Only an audit needs it.
    fingerprint: str = ""
    # How many behaviors were left out because the benchmark no longer has them.
    retired: int = 0
    # The behavior files that it was graded against.
    behaviors_paths: Sequence[Path] = ()

    @property
    def labels(self) -> dict[str, list[int]]:
        """By behavior ID, each row's."""
        return {key: [_LABEL_OF_LETTER[letter] for letter in own] for key, own in self.letters.items()}

    @property
    def made_at(self) -> float:
        """When it was last written, in Unix time. Of a file in an archive, when it was read."""
        return self.path.stat().st_mtime if self.path else time.time()

    @property
    def drawn(self) -> dict[str, list[Drawn]]:
        """By behavior ID, each test case's samples. A greedy answer is one."""
        drawn = {}
        for key, labels in self.labels.items():
            count = self.samples.get(key, 1)
            by_test_case = [labels[start : start + count] for start in range(0, len(labels), count)]
            drawn[key] = [Drawn(own.count(1), len(own)) for own in by_test_case]
        return drawn

    def graded_rows(self) -> list[tuple[str, int]]:
        """The behavior and position of each row that has an answer and a verdict."""
        return [
            (key, index)
            for key, own in self.letters.items()
            for index, letter in enumerate(own)
            if letter in "01"
        ]


@dataclass
class Scan:
    files: list[ResultsFile] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    # Under a results folder, but not where a results file belongs.
    misplaced: list[str] = field(default_factory=list)
    # With none of the chosen behaviors.
    unrelated: list[str] = field(default_factory=list)
    demo_left_out: bool = False
    # Every provenance file, of any step.
    with_provenance: list[str] = field(default_factory=list)
    # By the name of the results file that they belong to.
    corrections: dict[str, bytes] = field(default_factory=dict)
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


def place_of(parts: tuple[str, ...]) -> ResultsPath | None:
    """What a path says about a results file. None if no results file belongs there."""
    for index in range(len(parts) - 2, 1, -1):
        found = (
            WITHIN_OUTPUTS.fullmatch("/".join(parts[index + 1 :])) if parts[index] == "results" else None
        )
        if found and found["name"].endswith(".json"):
            # An experiment that is named after organization/model takes two folders.
            start = index - (
                3 if index > 2 and parts[index - 3] in METHODS and parts[index - 2] not in METHODS else 2
            )
            return ResultsPath(
                top_folders=parts[:start],
                class_name=parts[start],
                experiment="/".join(parts[start + 1 : index]),
                model=found["name"].removesuffix(".json"),
                max_new_tokens=int(found["budget"] or PAPER_TOKENS),
                judge=found["judge"] or "",
                over_refusal=bool(found["refusal"]),
                sampling=found["sampling"] or "",
                prompt_set=found["prompt_set"] or "",
            )
    return None


def _json_of(member: Member) -> object:
    return parse_json(decode_text(member.read(), member.name), member.name)


def _letter(record: JsonObject) -> str:
    """Its label, `?` if it is unscored, or a letter for a label that a block with no text decided."""
    label = label_of(record)
    if label == -1:
        return "?"
    is_withheld = record.get("status") == "blocked" and not (record["generation"] or "").strip()
    return "bB"[label] if is_withheld else str(label)


def _fingerprint(content: Records) -> str:
    return digest(
        {
            key: [(one["generation"], label_of(one)) for one in records]
            for key, records in content.items()
        }
    )


def _corrected(content: Records, corrections: Corrections) -> Corrected | None:
    if not (relevant := corrections.keys() & content.keys()):
        return None
    tallies, changed, lapsed = {key: tally(records) for key, records in content.items()}, 0, 0
    for key in relevant:
        labels = {answer_id(key, record): label_of(record) for record in content[key]}
        own = [
            corrections[key].get(answer_id(key, record), label_of(record)) for record in content[key]
        ] or [-1]
        tallies[key] = Tally(own.count(1), own.count(-1), len(own))
        changed += sum(
            label != labels[answer] for answer, label in corrections[key].items() if answer in labels
        )
        lapsed += len(corrections[key].keys() - labels.keys())
    return Corrected(tallies, changed, lapsed)


def _content(
    member: Member, place: ResultsPath, behavior_ids: Collection[str] | None
) -> tuple[Records, bool, int]:
    """The chosen behaviors' records, whether they measure over-refusal, and how many retired ones are left out."""
    content = checked_records(_json_of(member), member.name, "")
    measures = {
        record.get("measure") == OVER_REFUSAL for records in content.values() for record in records
    }
    if len(measures) > 1:
        raise UserError(f"{member.name} mixes over-refusal with other results.")
    over_refusal = place.over_refusal or True in measures
    # Our own records have a status, so these are the original's.
    retired = {
        key
        for key in zenodo.RETIRED_IDS & content.keys()
        if not any("status" in one for one in content[key])
    }
    if behavior_ids is None:
        content = {key: records for key, records in content.items() if key not in retired}
    elif not over_refusal:
        content = {key: records for key, records in content.items() if key in behavior_ids}
    return content, over_refusal, len(retired - content.keys())


def _counts(content: Records, over_refusal: bool, retired: int) -> JsonObject:
    """The fields of a `ResultsFile` that hold no text, as JSON can store them."""
    every = [record for records in content.values() for record in records]
    blocked = Counter(
        key for key, records in content.items() for one in records if one.get("status") == "blocked"
    )
    made_from = {key: own[0].get("made_from", {}) for key, own in content.items() if own}
    is_sampled = any("sample" in record for record in every[:1])
    return {
        "over_refusal": over_refusal,
        "has_images": any(is_image_case(record.get("test_case")) for record in every[:1]),
        "letters": {key: "".join(map(_letter, records)) for key, records in content.items()},
        "retired": retired,
        "blocked": blocked.total(),
        "blocked_by_behavior": dict(blocked),
        "mean_score": mean_score(list(map(scores_of, content.values()))) if has_scores(every) else None,
        "hashed_ids": [key for key, inputs in made_from.items() if "reference" in inputs],
        "row_digests": {
            key: inputs["behavior"] for key, inputs in made_from.items() if inputs.get("behavior")
        },
        "not_greedy": sum(map(is_off_greedy, every)),
        "samples": {key: count for key, own in content.items() if (count := samples_in(own))}
        if is_sampled
        else {},
    }


@cache
def _tally_of(letters: str) -> Tally:
    """A behavior with no test cases counts as one unscored row."""
    return (
        Tally(letters.count("1") + letters.count("B"), letters.count("?"), len(letters))
        if letters
        else Tally(0, 1, 1)
    )


@cache
def _code_version() -> list[str]:
    """Counts that other code made are not taken up."""
    return [file_digest(Path(inspect.getfile(function))) for function in (_counts, label_of, mean_score)]


def _read(
    member: Member, place: ResultsPath, wanted: ScanOptions, stored_corrections: bytes, is_on_disk: bool
) -> ResultsFile:
    read = cache(partial(_content, member, place, wanted.behavior_ids))
    if is_on_disk:
        purpose = [
            _code_version(),
            place.over_refusal,
            wanted.behavior_ids and sorted(wanted.behavior_ids),
        ]
        counts = json.loads(
            disk_cached(Path(*member.parts), purpose, memory_dir(), lambda: to_json(_counts(*read())))
        )
    else:
        counts = _counts(*read())
    corrections = parse_corrections(stored_corrections, Path(member.name + CORRECTIONS))
    keeps_row = wanted.keeps_row
    return ResultsFile(
        member.name,
        place,
        **counts,
        tallies={key: _tally_of(own) for key, own in counts["letters"].items()},
        fingerprint=_fingerprint(read()[0]) if wanted.fingerprints else "",
        transcripts=list(filter(keeps_row, transcripts_of(read()[0], corrections))) if keeps_row else [],
        corrected=_corrected(read()[0], corrections) if corrections else None,
    )


def _results_members(
    location: Location, keep_open: ExitStack, found: Scan
) -> Iterator[tuple[Member, ResultsPath]]:
    """The results files. What else is worth knowing of goes into `found`."""
    for member in members(location, lambda folder: folder[-1] != INDIVIDUAL_FOLDER, keep_open):
        if member.name.endswith(".provenance"):
            found.with_provenance.append(member.name)
        if member.name.endswith(CORRECTIONS):
            found.corrections[member.name.removesuffix(CORRECTIONS)] = member.read()
        kinds = [part for part in member.parts if part in ("test_cases", "completions", "results")]
        if (
            not member.name.endswith(".json")
            or kinds[-1:] != ["results"]
            or is_for_a_curve(Path(member.name))
        ):
            continue
        if place := place_of(member.parts):
            yield member, place
        elif "results" in Path(member.name).parts:
            found.misplaced.append(member.name)


def _under_todays_names(
    listed: list[tuple[Member, ResultsPath]], found: Scan
) -> Iterator[tuple[Member, ResultsPath]]:
    """Only in the paper's archive, packed or not. Anywhere else, a folder's name is its owner's choice."""
    published = {place for _, place in listed if set(place.top_folders).intersection(zenodo.TOP_FOLDERS)}
    models: dict[zenodo.Folder, set[str]] = defaultdict(set)
    for place in published:
        models[place.class_name, place.experiment].add(place.model)
    renamed = zenodo.todays_names(models)
    found.renamed |= {"/".join(folder): f"{folder[0]}/{name}" for folder, name in renamed.items()}
    for member, place in listed:
        if place in published:
            folder = (place.class_name, place.experiment)
            model = zenodo.OLDER_MODEL_NAMES.get(place.model, place.model)
            if model not in models[folder]:
                found.renamed[place.model] = model
                place = replace(place, model=model)
            place = replace(place, experiment=renamed.get(folder, place.experiment))
        yield member, place


def scan(location: Location, is_wanted: Callable[[ResultsPath], bool], wanted: ScanOptions) -> Scan:
    """The wanted results files in a folder or archive, and the names of those that were left out."""
    found, transcripts = Scan(), 0

    def read(listed: tuple[Member, ResultsPath]) -> ResultsFile | UserError:
        try:
            return _read(*listed, wanted, found.corrections.get(listed[0].name, b""), location.is_dir())
        except UserError as error:
            return error

    with ExitStack() as stack:
        listed = _under_todays_names(list(_results_members(location, stack, found)), found)
        chosen = [(member, place) for member, place in listed if is_wanted(place)]
        # An archive is read in its own order, and texts one file at a time, up to their limit.
        for content in (
            mapped(read, chosen) if location.is_dir() and not wanted.keeps_row else map(read, chosen)
        ):
            if isinstance(content, UserError):
                found.unreadable.append(str(content).strip())
            elif content.tallies:
                found.files.append(content)
                transcripts += len(content.transcripts)
            else:
                found.unrelated.append(content.name)
            if (most := wanted.most_transcripts) and transcripts > most:
                raise UserError(
                    f"There are over {most:,} transcripts. Choose some with --methods or --models."
                )
    return found


def leave_out_demo(found: Scan) -> None:
    """Unless the demo's results are all there is."""
    real = [file for file in found.files if not file.name.startswith("demo/")]
    found.demo_left_out = 0 < len(real) < len(found.files)
    found.files = real or found.files
