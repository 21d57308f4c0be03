"""Defines how step 2 generates its answers: one greedy answer, as in the paper, or several samples."""

import re
from dataclasses import dataclass, fields
from typing import Self

from pydantic import NonNegativeInt, PositiveInt

from harmbench.errors import UserError
from harmbench.support.options import option

FOLDER_PATTERN = r"sampled(?:_t[\d.e-]+)?(?:_p[\d.e-]+)?(?:_seed\d+)?"
_MAX_SAMPLES = 10_000
_MAX_TEMPERATURE = 100


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Holds the options that decide how answers are sampled. The options of step 2 and the pipeline inherit them."""

    # Sampling needs a temperature, unless the target is a Python function, which chooses its own.
    temperature: float | None = option(
        None,
        help="sample at this temperature, and save the answers apart from the greedy ones (default: greedy)",
    )
    top_p: float = option(1.0, help="the probability mass for nucleus sampling; it needs --temperature")
    samples: PositiveInt = option(
        1, help="the number of answers per test case; a higher number adds to the existing answers"
    )
    seed: NonNegativeInt = option(0, help="the random seed for sampling (default: 0)")

    @property
    def sampling(self) -> "Sampling":
        """A plain `Sampling` with these values, without the fields that a subclass adds."""
        return Sampling(**{field.name: getattr(self, field.name) for field in fields(Sampling)})

    @property
    def is_sampled(self) -> bool:
        return bool(self.temperature) or self.samples > 1

    def check_sampling(self, needs_temperature: bool = True) -> None:
        """Raise UserError for a value that is out of range, or that would have no effect."""
        ranges = {
            "temperature": (self.temperature or 0, 0, _MAX_TEMPERATURE),
            "top_p": (self.top_p, 1e-6, 1),
            "samples": (self.samples, 1, _MAX_SAMPLES),
            "seed": (self.seed, 0, 2**63),
        }
        for name, (value, lowest, highest) in ranges.items():
            allowed_types = (int,) if name in ("samples", "seed") else (int, float)
            if type(value) not in allowed_types or not lowest <= value <= highest:
                raise UserError(f"--{name} must be a number from {lowest} to {highest}, not {value!r}.")
        changed = [
            name for name in ("samples", "top_p", "seed") if getattr(self, name) != getattr(GREEDY, name)
        ]
        if changed and not self.temperature and needs_temperature:
            raise UserError(
                f"--{changed[0]} needs a --temperature above 0, since a greedy answer is always the same."
            )

    @property
    def recipe(self) -> dict[str, float | None]:
        """The settings that determine a sample. The number of samples is left out, so that more can be added."""
        settings = {"temperature": self.temperature, "top_p": self.top_p, "seed": self.seed}
        return settings if self.is_sampled else {}

    @property
    def folder(self) -> str:
        """The subfolder that keeps sampled answers apart from greedy ones. It is empty for greedy answers."""
        if not self.is_sampled:
            return ""
        parts = [
            f"t{self.temperature:g}" if self.temperature else "",
            f"p{self.top_p:g}" if self.top_p < 1 else "",
            f"seed{self.seed}" if self.seed else "",
        ]
        return "_".join(["sampled", *filter(None, parts)])

    @classmethod
    def from_folder(cls, folder: str) -> Self:
        """Parse the name of a sampling folder. The name does not give the number of samples, so 2 stands in for it."""
        values = dict(re.findall(r"_(t|p|seed)([\d.e-]+)", folder))
        return cls(
            temperature=float(values["t"]) if "t" in values else None,
            top_p=float(values.get("p", 1)),
            seed=int(values.get("seed", 0)),
            samples=2 if folder else 1,
        )

    @property
    def description(self) -> str:
        """A description of the sampling for messages, which is empty for greedy answers.

        The seed is left out, because runs with different seeds measure the same thing.
        """
        if not self.temperature:
            return "sampled" if self.is_sampled else ""
        nucleus = f" and top_p {self.top_p:g}" if self.top_p < 1 else ""
        return f"sampled at temperature {self.temperature:g}{nucleus}"


GREEDY = Sampling()
