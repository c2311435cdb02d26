import json
import shutil
from types import SimpleNamespace

import pytest

from mlxd.daemon.cli.bench.contest import Plan
from mlxd.daemon.cli.bench.report import agreement, attention, first_differences, table
from mlxd.daemon.cli.bench.workloads import WORKLOADS, Target, Workload


def test_bench_measures_with_speculation_and_without_and_outlives_a_refusal(
    mlxd, echo_folders, tmp_path, monkeypatch
):
    model = shutil.copytree(echo_folders["qwen3"], tmp_path / "model")
    (model / "generation_config.json").write_text('{"repetition_penalty": 50}')  # which the peer ignores
    refused = Workload("Wrong", lambda target: target.ask("x", top_p=7).tokens)
    monkeypatch.setitem(WORKLOADS, "refused", refused)
    run = mlxd("bench", model, "--prompt-words", 150, "--reply-tokens", 8, "--json")
    results = json.loads(run.stdout)["results"]
    assert json.loads(run.stdout)["differs_at"] == {"mlxd, no speculation": None, "mlx_lm.server": None}
    assert list(results) == list(WORKLOADS)
    timed = json.loads(run.stdout)["attention"]
    assert timed and "fused" in attention(timed) and "product" in attention(timed)
    assert results.pop("refused")["figures"] == {}
    assert "mlxd: Wrong was not measured: top_p" in run.stderr
    for name, result in results.items():
        assert (
            list(result["figures"])
            == ["mlxd", "mlxd, no speculation", "mlx_lm.server"][: 2 if "schema" in name else 3]
        )
        assert min(result["figures"].values()) > 0


@pytest.mark.parametrize(("model_type", "given"), [("llama", True), ("qwen3_5_mtp", False)])
def test_the_peer_is_given_only_a_drafter_that_it_can_run(tmp_path, model_type, given):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours, _, peer = Plan(tmp_path / "model", tmp_path).contenders()
    assert "--draft-model" in ours.command and ("--draft-model" in peer.command) is given


def test_a_server_that_does_not_start_is_quoted(mlxd, tmp_path):
    assert "no config.json" in mlxd("bench", tmp_path, status=1).stderr


def test_a_thought_and_its_answer_compare_equal_however_a_server_sends_them():
    def text(*deltas):
        def chat(request):
            assert request["chat_template_kwargs"]["enable_thinking"]
            usage = {"prompt_tokens": 1, "completion_tokens": 1}
            return [{"choices": [{"delta": delta}], "usage": usage} for delta in deltas]

        return Target(SimpleNamespace(chat=chat), "model", 1, 48).greedy_text()

    harmony = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Wheels."
    ours = text({"reasoning_content": "Hm."}, {"content": "Wheels."})
    assert ours == text({"reasoning": "\nHm.\n"}, {"content": "\n\nWheels."}) == text({"content": harmony})


def test_greedy_texts_that_differ_are_reported():
    differences = first_differences({"mlxd": "a bicycle", "b": "a bicycle", "c": "a bike"})
    assert differences == {"b": None, "c": 4}
    assert "c differs after 4 characters" in agreement(differences)


def test_a_speed_up_is_above_one_for_rates_and_for_times():
    figures = {
        "decode": {"a": 30.0, "b": 20.0},
        "cached": {"a": 10.0, "b": 40.0},
        "no-schema": {"a": 100.0},
        "schema": {"a": 96.0, "b": 50.0},
        "edit": {"b": 5.0},
    }
    *rows, _, summary = table(figures, ["a", "b"]).splitlines()
    assert [row.split("|")[-2].strip() for row in rows[2:]] == ["1.50x", "4.00x", "-", "1.92x", "-"]
    assert "-4.0% (a)" in summary
