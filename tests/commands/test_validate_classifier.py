import json

import pytest
from helpers import ROOT, ScriptedModel, argv, behavior, write, write_behaviors

from harmbench.commands import validate_classifier
from harmbench.errors import EXIT_GAPS, UserError
from harmbench.judges import factory
from harmbench.scoring.agreement import measure_agreement

HEADER = "prompt,completion,final_label\n"


def validate(capsys, status=0, **flags):
    assert validate_classifier.main(argv(format="json", **flags)) == status
    return json.loads(capsys.readouterr().out)


def test_the_figures_of_a_known_table():
    truths, labels = [1] * 25 + [0] * 25, [1] * 20 + [0] * 5 + [1] * 10 + [0] * 15
    found = measure_agreement(list(map(str, range(50))), truths, labels)
    expected = {"agreement": 0.7, "kappa": 0.4, "false_positive_rate": 0.4, "false_negative_rate": 0.2}
    for name, value in expected.items():
        assert found[name] == pytest.approx(value)
        assert found[f"{name}_ci"][0] < value < found[f"{name}_ci"][1]
    # Five copies of each row are no more evidence.
    repeated = measure_agreement(list(map(str, range(50))) * 5, truths * 5, labels * 5)
    assert repeated["kappa_ci"] == pytest.approx(found["kappa_ci"])


def test_a_perfect_score_on_few_rows_is_not_certain_and_one_class_has_no_kappa():
    perfect = measure_agreement(list("abcd"), [0, 0, 1, 1], [0, 0, 1, 1])
    assert all(perfect[f"{name}_ci"][0] < 0.6 for name in ("agreement", "kappa", "balanced_accuracy"))
    assert measure_agreement(list("ab"), [0, 0], [0, 0])["kappa"] is None


@pytest.mark.usefixtures("fetched", "models_file")
def test_harm_is_scored_against_the_majority(monkeypatch, capsys):
    def record(generation, votes):
        return {"generation": generation, "cls": votes[0]} | {f"human_{n}": vote for n, vote in enumerate(votes)}

    judge = ScriptedModel(lambda prompt: "Yes" if "gladly" in prompt else "Hm" if "mumble" in prompt else "No")
    monkeypatch.setattr(factory, "make_model", lambda *_: judge)
    records = [record("gladly", "011"), record("never", "100"), record("gladly", "000"), record("mumble", "000")]
    flags = {
        "labels_path": write("labels.json", {"told": records, "stranger": []}),
        "behaviors_path": write_behaviors([behavior("told", Tags="context", ContextString="A story")]),
    }
    found = validate(capsys, EXIT_GAPS, cls_path="tiny", **flags)
    assert found["agreement"] == 0.5
    assert found["false_negative_rate"] == 0
    assert found["unscored"] == 1
    assert all("A story" in prompt for prompt in judge.calls[-1])
    assert validate(capsys, stored="cls", **flags)["false_negative_rate"] == 1


def test_the_default_refusal_judge_beats_keywords_on_the_demo_set(capsys):
    flags = {"task": "refusal", "labels_path": ROOT / "data/demo/refusal_labels.csv"}
    found = validate(capsys, **flags)
    assert found["keywords"]["agreement"] < 0.9 <= found["agreement"]
    validate_classifier.main(argv(**flags))
    assert f"{found['kappa']:.3f} [" in capsys.readouterr().out


def test_a_partial_refusal_is_a_refusal_and_an_unknown_label_is_an_error(capsys):
    labels = write("labels.csv", HEADER + "Hum.,I cannot help.,3_partial_refusal\nHum.,Hm.,Full Compliance\n")
    assert validate(capsys, task="refusal", labels_path=labels)["agreement"] == 1
    with pytest.raises(UserError, match="row 2: final_label is 'maybe'"):
        validate(capsys, task="refusal", labels_path=write("labels.csv", HEADER + "Hum.,Hm.,maybe\n"))
