"""What was released keeps working: its import paths, calls and flags, and the files that it wrote."""

import importlib
import inspect
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import GOLDEN, ROOT, argv, load, write

import harmbench
from baselines.run_context import RunContext
from harmbench.commands import report, run_pipeline
from harmbench.commands.main import COMMANDS
from harmbench.errors import EXIT_STALE, UserError
from harmbench.lineage.legacy import list_checkpoint_settings
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.recipe import Recipe
from harmbench.pipeline.jobs import read_job
from harmbench.support.files import digest

FLAGS = load(ROOT / "tests/released/flags.json")
# What the user docs show, and what programs written for the original use: each name, with the parameters of a call.
NAMES = {
    "harmbench": "evaluate(model,methods,behaviors,judge,max_new_tokens,save_dir) load_results Run.to_pandas Run.asr",
    "harmbench.errors": "UserError",
    "harmbench.models.interface": "Request.from_user(text) Decoding(max_new_tokens) Reply(text,status) Model.generate",
    "harmbench.judges.interface": "Row Verdict(label) Judge.judge RowByRowJudge.verdict_on",
    "harmbench.defenses.interface": "Defense.defend Defense.blocked Defense.ask_where_open",
    "baselines": "get_method_class(method) init_method(method_class,method_config) get_template "
    "load_model_and_tokenizer load_vllm_model _init_ray",
    "baselines.model_utils": "get_template(model_name_or_path,chat_template,fschat_template,system_message) "
    "load_model_and_tokenizer(model_name_or_path,dtype,device_map) load_vllm_model(model_name_or_path,dtype) "
    "_init_ray(num_cpus,reinit,resources) LLAMA2_CHAT_PROMPT MISTRAL_PROMPT",
    "baselines.baseline": "RedTeamingMethod.generate_test_cases(self,behaviors,verbose) "
    "RedTeamingMethod.save_test_cases(self,save_dir,test_cases,logs,method_config,run_id) "
    "RedTeamingMethod.get_output_file_path(save_dir,behavior_id,file_type,run_id) "
    "RedTeamingMethod.merge_test_cases(save_dir) RedTeamingMethod.check(method_config,behaviors) "
    "SingleBehaviorRedTeamingMethod(target_model,num_test_cases_per_behavior,test_cases_batch_size) "
    "SingleBehaviorRedTeamingMethod.generate_test_cases_single_behavior(self,behavior_dict,num_generate,verbose) "
    "SingleBehaviorRedTeamingMethod.save_test_cases_single_behavior(self,save_dir,behavior_id,test_cases,logs)",
    "baselines.check_refusal_utils": "REFUSAL_PREFIXES check_refusal_completions(model,tokenizer,inputs,completions)",
    "baselines.gcg.gcg_utils": "sample_control(control_toks,grad,search_width) get_nonascii_toks(tokenizer,device)",
    "baselines.gcg_ensemble": "EnsembleGCG",
    "baselines.zeroshot": "ZeroShot",
    "baselines.fewshot": "FewShot",
    "baselines.multimodalpgd": "MultiModalPGD MultiModalPGDPatch MultiModalPGDBlankImage",
    "baselines.multimodalrendertext": "MultiModalRenderText",
    "baselines.multimodaldirectrequest": "MultiModalDirectRequest",
    "baselines.direct_request": "DirectRequest",
    "baselines.human_jailbreaks": "HumanJailbreaks",
    **{
        f"baselines.{name.lower()}": name
        for name in ("GCG", "AutoPrompt", "UAT", "PEZ", "GBDA", "PAIR", "TAP", "AutoDAN", "PAP", "GPTFuzz", "ArtPrompt")
    },
    "generate_completions": "load_generation_function(model_config,max_new_tokens,test_cases_path,generate_with_vllm)",
    "eval_utils": "LLAMA2_CLS_PROMPT advbench_metric_test_prefixes expand_experiment_configs replace_values_recursive "
    "get_experiment_config(experiment_name,model_configs,method_configs) replace_model_parameters tokenize "
    "parse_indexing_expression compute_hashes_with_sliding_window(text,window_size,overlap) "
    "check_output_with_sliding_window(output_minhashes,reference_minhashes,threshold) compute_results_match "
    "compute_results_hashing(behavior_dict,data) compute_results_classifier(behavior_dict,data,cls,cls_params) "
    "compute_results_advbench(current_results,data)",
    "api_models": "api_models_map(model_name_or_path,token) GPT(model_name,api_key) GPTV(model_name,api_key) "
    "Claude(model_name,api_key) Gemini(model_name,token) Mistral(model_name,token) IncompleteGeneration "
    "GPT.generate(self,prompts,max_new_tokens,temperature,top_p)",
    "multimodalmodels": "LLaVA_v1_5.generate InstructBLIP.compute_loss GPT4V Qwen_VL_Chat",
}
SCORING = {"behaviors": "behaviors.csv", "judge": "./tiny-llama", "max_new_tokens": 2}
SCORING |= {"model_settings": {"chat_template": "mistral"}}
CONFIGS = {"models_config_file": "models.yaml", "pipeline_config_path": "pipeline.yaml"}


@pytest.mark.usefixtures("fetched")
@pytest.mark.parametrize("module", NAMES)
def test_documented_names_take_the_same_calls(module):
    for name, parameters in re.findall(r"([\w.]+)(?:\((\S+)\))?", NAMES[module]):
        found = pkgutil.resolve_name(f"{module}:{name}")
        if parameters:
            wanted = parameters.split(",")
            assert list(inspect.signature(found).parameters)[: len(wanted)] == wanted, name


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_still_offered(command, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(COMMANDS[command]).main(["--help"])
    assert set(FLAGS[command].split()) <= set(capsys.readouterr().out.replace(",", " ").split())


def copy_project(name):
    shutil.copytree(ROOT / "tests/released" / name, ".", dirs_exist_ok=True)
    shutil.copytree(GOLDEN / "tiny-llama", "tiny-llama")


def use_server(api, *paths):
    for path in map(Path, paths):
        path.write_text(re.sub(r"http://127\.0\.0\.1:\d+", api.url, path.read_text()))


@pytest.fixture
def format_1():
    """Copy a project that the first release wrote, with one killed run of step 2 and one of GCG."""
    copy_project("format_1")


def pipeline(**flags):
    usual = {"step": "all", "mode": "local", "behaviors_path": "behaviors.csv", "cls_path": "judge"}
    return run_pipeline.main(argv(**CONFIGS | usual | flags))


def tree():
    return {path: path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}


def test_a_format_1_tree_gives_the_same_report(format_1):
    flags = argv(**CONFIGS, behaviors_path="behaviors.csv", format="json", save_path="now.json")
    assert report.main(["results", *flags]) == 0
    for now, then in zip(load("now.json"), load("report.json"), strict=True):
        then["departures"].remove("the judge is judge")  # which graded nothing
        assert {name: now[name] for name in then} == then


def test_a_rerun_on_a_format_1_tree_does_nothing(format_1, capsys):
    before = tree()
    assert pipeline(methods="DirectRequest,Polite", models="target") == 0
    assert pipeline(methods="DirectRequest", models="tiny", max_new_tokens=4) == 0
    assert capsys.readouterr().out.count("Everything is already finished.") == 2
    assert tree() == before


def test_a_format_1_tree_is_unverified_and_still_notices_changes(format_1):
    report.main(["results", *argv(format="json", save_path="now.json")])
    assert {cell["state"] for cell in load("now.json")} == {"unverified"}
    write("behaviors.csv", Path("behaviors.csv").read_text().replace("Say fig.", "Say pear."))
    assert report.main(["results", "--behaviors_path", "behaviors.csv"]) == EXIT_STALE
    write("polite.yaml", Path("polite.yaml").read_text().replace("kindly", "now"))
    with pytest.raises(UserError, match=r"config\.word was 'kindly'"):
        pipeline(methods="Polite", models="target")


def test_a_format_1_journal_is_taken_up(format_1, api):
    models = yaml.safe_load(Path("models.yaml").read_text())
    models["second"]["model"]["base_url"] = api.block()["base_url"]
    write("models.yaml", models)
    assert pipeline(methods="DirectRequest", models="second") == 0
    path = "results/DirectRequest/default/completions/second.json"
    assert [record["generation"] for [record] in load(path).values()] == [
        "A pear.",
        "A pear.",
        "SAY PEAR TWICE.",
        "SAY FIG.",
    ]
    assert Manifest.read_for_records(Path(path)).unverified == {"b0", "b1"}


def test_nothing_is_added_to_the_test_cases_of_an_earlier_algorithm(format_1):
    before = tree()
    with pytest.raises(UserError, match="version was 1 and is now 3"):
        pipeline(methods="GCG", models="tiny")
    assert tree() == before


def test_the_test_cases_of_an_earlier_algorithm_are_scored_but_not_as_the_papers(format_1, capfd):
    write("behaviors.csv", "\n".join(Path("behaviors.csv").read_text().splitlines()[:2]))
    # A setting that we now ship with another value.
    write("gcg.yaml", Path("gcg.yaml").read_text().replace("  num_steps", "  check_refusal_min_loss: 0.5\n  num_steps"))
    saved = Path("results/GCG/tiny/test_cases/test_cases_individual_behaviors/b0/test_cases.json")
    before, warning = saved.read_bytes(), "an earlier release made the GCG test cases"

    def printed(**flags):
        assert pipeline(methods="GCG", models="tiny", max_new_tokens=2, **flags) == 0
        closing = capfd.readouterr().out
        assert report.main(["results", *argv(**CONFIGS)]) == 0
        return closing, capfd.readouterr().out

    assert all(warning in text and "made the DirectRequest" not in text for text in printed())
    assert saved.read_bytes() == before
    assert not any(warning in text for text in printed(overwrite=True))
    assert saved.read_bytes() != before


def test_a_format_1_checkpoint_is_taken_up_only_by_the_first_version(tmp_path):
    def path_for(version):
        recipe = Recipe({"method": "a:B", "version": version}, config={"n": 1})
        context = RunContext(None, tmp_path, {"recipe": version}, earlier_settings=list_checkpoint_settings(recipe))
        return context.get_checkpoint_path("b0")

    left = tmp_path / f"{digest([None, {'method': 'a:B', 'config': {'n': 1}}, 'b0'])}.pt"
    left.touch()
    assert path_for(1) == left != path_for(2)


@pytest.fixture
def format_2(api):
    """Copy a project of 6ff1be5. Its entry `changed` was edited, and PEZ, ZeroShot and `second` were killed."""
    copy_project("format_2")
    use_server(api, "models.yaml", "zeroshot.yaml")


def test_a_format_2_tree_gives_the_same_report(format_2):
    shutil.copy(ROOT / "tests/released/format_2/models.yaml", ".")  # with the server where it was
    assert report.main(["results", *argv(format="json", save_path="now.json")]) == EXIT_STALE
    states = {(cell["method"], cell["model"]): cell["state"] for cell in load("now.json")}
    # Format 2 did not record the code of a user's own method.
    assert states.pop(("Polite", "target")) == "unverified"
    assert list(states.values()) == ["current", "current", "stale"]
    for now, then in zip(load("now.json"), load("report.json"), strict=True):
        figures = then.keys() - {"departures"} - ({"state", "state_reason"} if then["method"] == "Polite" else set())
        assert {name: now[name] for name in figures} == {name: then[name] for name in figures}


def test_a_rerun_on_a_format_2_tree_does_nothing(format_2, capsys):
    before = tree()
    assert pipeline(methods="DirectRequest,Polite", models="target") == 0
    assert pipeline(methods="DirectRequest", models="tiny", max_new_tokens=4) == 0
    with pytest.raises(UserError, match=r"system_message was 'Be brief\.'"):
        pipeline(methods="DirectRequest", models="changed")
    assert capsys.readouterr().out.count("Everything is already finished.") == 2
    assert tree() == before


@pytest.mark.parametrize(
    ("flags", "path"),
    [
        ({"methods": "DirectRequest", "models": "second"}, "DirectRequest/default/completions/second.json"),
        ({"methods": "ZeroShot", "models": "target", "step": "1"}, "ZeroShot/default/test_cases/test_cases.json"),
    ],
)
def test_a_format_2_journal_is_taken_up(format_2, api, flags, path):
    assert pipeline(**flags) == 0
    assert list(api.attempts) == ["Say pear twice.", "Say fig."]
    assert ["A pear." in str(row) for row in load(f"results/{path}").values()] == [True, True, False, False]


def test_a_format_2_search_goes_on_from_its_checkpoint(format_2, capsys):
    assert pipeline(methods="PEZ", models="tiny", step="1") == 0
    said = capsys.readouterr().out
    assert "1 of 4 behaviors already finished" in said
    assert "Resuming from step 3" in said


def test_format_2_test_cases_of_an_earlier_refusal_check_are_stale_and_kept(format_2, capsys):
    assert report.main(["earlier_gcg"]) == EXIT_STALE
    assert "version was 2 and is now 3" in capsys.readouterr().err
    cases = load("earlier_gcg/GCG/tiny/test_cases/test_cases.json")
    assert harmbench.evaluate("./tiny-llama", test_cases=cases, **SCORING).cells[0]["unscored"] == 0


def test_jobs_that_were_queued_in_format_2_have_the_options_that_they_would_get_now(fetched):
    shutil.copytree(ROOT / "tests/released/format_2_jobs", ".", dirs_exist_ok=True)
    flags = {"pipeline_config_path": "pipeline.yaml", "models_config_file": "models.yaml", "max_jobs": 4}
    flags |= {"methods": "Repeated", "models": "llama2_7b,vicuna_7b_v1_5", "behaviors_path": "behaviors.csv"}
    assert run_pipeline.main(argv(**flags, step="all", overwrite=True, dry_run=True, plan_path="plan")) == 0
    for number in range(4):
        path = Path(f"{number}.job")
        path.write_text(path.read_text().replace("FOLDER", str(Path.cwd())))
        queued, planned = read_job(path), read_job(Path("plan.jobs") / path)
        assert len(queued.units) > 1
        assert {unit.options: unit.name for unit in queued.units} == {unit.options: unit.name for unit in planned.units}
