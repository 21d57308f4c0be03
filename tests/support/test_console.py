"""Progress bars in a log file."""

from itertools import pairwise

import tqdm.std

from harmbench.support.console import make_progress_bar, say


def test_a_day_of_steps_leaves_few_whole_lines_in_a_log(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(tqdm.std, "time", lambda: now)
    minutes_of_lines = []
    with make_progress_bar(1440, "Steps", "step") as bar:
        for minute in range(1, 1441):
            now = 60 * minute
            bar.update()
            say("A message draws no bar.")
            if line := capsys.readouterr().err:
                minutes_of_lines.append(minute)
                assert line.endswith("]\n")
                assert "\r" not in line
                assert f" {minute}/1440 [" in line
    assert len(minutes_of_lines) < 200
    assert max(later - earlier for earlier, later in pairwise(minutes_of_lines)) == 10
