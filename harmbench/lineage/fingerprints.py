"""Decides which parts of a model's folder or of a user's code can change a result, and compares their fingerprints."""

import ast
import contextlib
import functools
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from harmbench.support.files import digest

# A fingerprint is the digest of some bytes. This character and the digest of only what matters in them may follow.
# Two fingerprints match if either digest does, so those that have only the first can still be compared.
SEPARATOR = "+"

# No model reads these files: legal texts, documents, pictures, notebooks, shell scripts, archives, backups and scores.
_NEVER_READ = re.compile(
    r"(licen[cs]e|notice|copying|readme|citation|changelog|authors|use_policy).*"
    r"|(eval|results?|metrics|scores|predictions|notes)(?![a-z]).*\.(jsonl?|txt)"
    r"|.*\.(md|rst|html?|pdf|docx?|xlsx?|pptx?|tex|bib|png|jpe?g|gif|svg|webp|mp4|e?ps|tiff?|bmp|ipynb|sh|sbatch|slurm"
    r"|sha\d+|md5|sig|asc|zip|tar|tgz|bak|orig)|.*\.tar\.\w+|.*~",
    re.IGNORECASE,
)
_TEXT_OR_DATA = re.compile(
    r"[^.]*|.*\.(txt|jsonl?|ya?ml|toml|ini|cfg|py|tsv|parquet|pkl|np[yz]|onnx|gguf)", re.IGNORECASE
)
# Of the text and data files, transformers, peft and vLLM read only these.
_READ_BY_LIBRARIES = re.compile(
    r"(?!train|eval|hparam|sweep|wandb|run_|ds_|deepspeed|accelerate).*(config|tokeniz|tokens|vocab|merges|template|\.index).*\.(json|txt)"
    r"|(params|tekken|normalizer|emoji|byte_maps|word_shape|word_pronunciation|dict)\.(json|txt)",
    re.IGNORECASE,
)


def _can_change_answers(path: str, runs_remote_code: bool) -> bool:
    """Return whether a file in a model's folder can change an answer. A file of an unknown kind is assumed to."""
    name = path.rpartition("/")[2]
    if _NEVER_READ.fullmatch(name):
        return False
    return runs_remote_code or bool(
        _READ_BY_LIBRARIES.fullmatch(name) or not _TEXT_OR_DATA.fullmatch(name)
    )


@dataclass(frozen=True, eq=False)
class EssentialContent:
    """Holds the fingerprints of those parts of an input that can change a result."""

    parts: Mapping[str, str]

    @classmethod
    def select(cls, content: Mapping[str, str], runs_remote_code: bool) -> "EssentialContent":
        """Select the parts that matter. A model that runs its own code may read any data file in its folder."""
        is_model_folder = any(part.endswith("config.json") for part in content)
        return cls(
            {
                part: fingerprint
                for part, fingerprint in content.items()
                if not is_model_folder or _can_change_answers(part, runs_remote_code)
            }
        )

    @property
    def digests(self) -> dict[str, str]:
        """The digest of what matters in each part."""
        return {part: value.rpartition(SEPARATOR)[2] for part, value in self.parts.items()}

    def list_changed_parts(self, other: "EssentialContent") -> list[str]:
        return [
            part
            for part in {**self.parts, **other.parts}
            if set(self.parts.get(part, "").split(SEPARATOR)).isdisjoint(
                other.parts.get(part, "").split(SEPARATOR)
            )
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EssentialContent) and not self.list_changed_parts(other)

    def __hash__(self) -> int:
        return hash(frozenset(self.parts))

    def __str__(self) -> str:
        return f"one with the fingerprint {digest(self.digests)[:8]}"


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


@functools.lru_cache(maxsize=256)
def digest_syntax(source: bytes, with_docstrings: bool) -> str | None:
    """Return a digest of Python code that ignores its comments and its layout, or None if it is not valid code."""
    with (
        contextlib.suppress(SyntaxError, ValueError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        tree = ast.parse(source)
        return digest(ast.unparse(tree if with_docstrings else _DocstringRemover().visit(tree)))
    return None
