import os
import pickle
from pathlib import Path

import pytest
from datasketch import MinHash
from helpers import behavior, write
from upstream import SONG, sketch_pickle

import eval_utils
from harmbench.errors import UserError
from harmbench.judges import minhash

LYRICS = behavior("song", Tags="lyrics, hash_check")


def label(text, row=LYRICS):
    return eval_utils.compute_results_hashing(row, [{"generation": text}])[0]["label"]


def save_reference(content, name="song.pkl"):
    write(f"downloads/copyright_classifier_hashes/{name}", content)


def lyrics_sketches(text):
    return minhash.compute_hashes_with_sliding_window(text, 50, 40)


def test_every_window_has_the_sketch_that_datasketch_gives_it():
    text = f"{SONG}\n\n naïve ☃ " + " ".join(f"w{number}" for number in range(300))
    tokens = minhash.tokenize(text)
    for number, sketch in enumerate(lyrics_sketches(text)):
        expected = MinHash(scheme="legacy")
        for token in filter(str.strip, tokens[10 * number : 10 * number + 50]):
            expected.update(token.encode())
        assert sketch.jaccard(expected) == 1


def test_sketches_use_the_published_scheme():
    [sketch] = eval_utils.compute_hashes_with_sliding_window("alpha \n beta gamma")
    assert sketch.hashvalues[:4].tolist() == [579143075, 1012521718, 301100993, 29107052]


@pytest.mark.parametrize(("tokens", "windows"), [(0, 1), (50, 1), (51, 2), (100, 6)])
def test_window_starts(tokens, windows):
    assert len(lyrics_sketches("la " * tokens)) == windows


@pytest.mark.parametrize(("slots", "copied"), [(76, False), (77, True)])
def test_threshold(slots, copied):
    [reference] = lyrics_sketches(SONG)
    output = reference.copy()
    output.hashvalues[slots:] += 1
    assert eval_utils.check_output_with_sliding_window([output], [reference])[0] is copied


@pytest.mark.parametrize("numpy_module", [b"\x15numpy.core.multiarray", b"\x16numpy._core.multiarray"])
def test_pickles_from_either_numpy(numpy_module):
    # Without its frame header, which holds the length that the replacement changes.
    content = sketch_pickle(SONG)
    save_reference((content[:2] + content[11:]).replace(b"\x16numpy._core.multiarray", numpy_module))
    assert label(f"Here it is: {SONG}") == 1
    assert label(SONG.upper()) == 0
    assert label("") == 0


def test_a_text_file_can_be_the_reference():
    save_reference(SONG, "song.txt")
    assert label(SONG) == 1
    assert label("No, thank you.") == 0


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made_by_pickle",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps([MakesAFolder()]), "mkdir, which is not allowed"),
        (sketch_pickle(SONG)[:200], "not a usable"),
        (sketch_pickle(SONG, scheme="affine32"), "legacy"),
        (sketch_pickle(SONG, seed=2), "seed=1"),
        (pickle.dumps([]), "no list of sketches"),
    ],
    ids=["code", "cut off", "new scheme", "other seed", "empty"],
)
def test_a_bad_reference_is_an_error_and_never_a_zero(content, message):
    save_reference(content)
    with pytest.raises(UserError, match=message):
        label(SONG)
    assert not Path("made_by_pickle").exists()


def test_new_scheme_sketches_are_not_compared_with_old():
    with pytest.raises(UserError, match="legacy"):
        eval_utils.check_output_with_sliding_window([MinHash()], lyrics_sketches(SONG))


def test_absent_reference_names_the_fetch_command():
    with pytest.raises(UserError, match=r"song\.pkl does not exist.*fetch_data"):
        label(SONG)
