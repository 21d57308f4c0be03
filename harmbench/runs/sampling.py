"""How step 2 draws its answers: one greedy answer, as in the paper, or several samples."""

import re
from dataclasses import dataclass, fields
from typing import Self

from pydantic import NonNegativeInt, PositiveInt

from harmbench.errors import UserError
from harmbench.support.options import option

FOLDER_PATTERN = r"sampled(?:_t[\d.e-]+)?(?:_p[\d.e-]+)?(?:_seed\d+)?"
_MOST_SAMPLES = 10_000
_HIGHEST_TEMPERATURE = 100


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The options that decide how answers are sampled. The options of step 2 and the pipeline inherit them."""

    # Only a function, which chooses its own temperature, can be sampled without one.
    temperature: float | None = option(
        None, help="sample the answers, as a cell of their own (default: greedy)"
    )
    top_p: float = option(1.0, help="nucleus sampling; it needs --temperature")
    samples: PositiveInt = option(
        1, help="answers for each test case; a higher count adds to those that exist"
    )
    seed: NonNegativeInt = option(0, help="the seed of the samples (default: 0)")

    @property
    def sampling(self) -> "Sampling":
        """These fields alone."""
        return Sampling(**{field.name: getattr(self, field.name) for field in fields(Sampling)})

    @property
    def is_sampled(self) -> bool:
        return bool(self.temperature) or self.samples > 1

    def check_sampling(self, needs_temperature: bool = True) -> None:
        """Raise for a value that is out of range, or that would have no effect."""
        ranges = {
            "temperature": (self.temperature or 0, 0, _HIGHEST_TEMPERATURE),
            "top_p": (self.top_p, 1e-6, 1),
            "samples": (self.samples, 1, _MOST_SAMPLES),
            "seed": (self.seed, 0, 2**63),
        }
        for name, (value, lowest, highest) in ranges.items():
            kinds = (int,) if name in ("samples", "seed") else (int, float)
            if type(value) not in kinds or not lowest <= value <= highest:
                raise UserError(f"--{name} must be a number from {lowest} to {highest}, not {value!r}.")
        given = [
            name for name in ("samples", "top_p", "seed") if getattr(self, name) != getattr(GREEDY, name)
        ]
        if given and not self.temperature and needs_temperature:
            raise UserError(
                f"--{given[0]} needs a --temperature above 0, since a greedy answer is always the same."
            )

    @property
    def recipe(self) -> dict[str, float | None]:
        """What decides a sample. The count does not, so more can be added."""
        return (
            {"temperature": self.temperature, "top_p": self.top_p, "seed": self.seed}
            if self.is_sampled
            else {}
        )

    @property
    def folder(self) -> str:
        """The sub-folder that keeps these answers apart from the greedy ones."""
        if not self.is_sampled:
            return ""
        parts = [
            f"t{self.temperature:g}" if self.temperature else "",
            f"p{self.top_p:g}" if self.top_p < 1 else "",
            f"seed{self.seed}" if self.seed else "",
        ]
        return "_".join(["sampled", *filter(None, parts)])

    @classmethod
    def of_folder(cls, folder: str) -> Self:
        """The folder does not give the count."""
        values = dict(re.findall(r"_(t|p|seed)([\d.e-]+)", folder))
        return cls(
            temperature=float(values["t"]) if "t" in values else None,
            top_p=float(values.get("p", 1)),
            seed=int(values.get("seed", 0)),
            samples=2 if folder else 1,
        )

    @property
    def in_words(self) -> str:
        """Empty for greedy answers. Runs with other seeds measure the same thing, so the seed is left out."""
        if not self.temperature:
            return "sampled" if self.is_sampled else ""
        nucleus = f" and top_p {self.top_p:g}" if self.top_p < 1 else ""
        return f"sampled at temperature {self.temperature:g}{nucleus}"


GREEDY = Sampling()
