"""The ASR, its intervals and a judge's agreement with people: arithmetic, with no files."""
