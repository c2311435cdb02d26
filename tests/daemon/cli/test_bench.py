import json

from mlxd.daemon.cli.bench.contest import Contender, markdown
from mlxd.daemon.cli.bench.workloads import WORKLOADS, Workload


def test_bench_measures_with_speculation_and_without_and_outlives_a_refusal(mlxd, echo_folders, monkeypatch):
    overflow = Workload("Too long", lambda target: target.ask("x" * 40_000).tokens)
    monkeypatch.setitem(WORKLOADS, "overflow", overflow)
    run = mlxd("bench", echo_folders["qwen3"], "--prompt-words", 150, "--reply-tokens", 8, "--json")
    results = json.loads(run.stdout)["results"]
    assert list(results) == list(WORKLOADS)
    assert results.pop("overflow")["figures"] == {}
    assert "Too long was not measured: prompt is too long" in run.stderr
    for result in results.values():
        assert list(result["figures"]) == ["mlxd", "mlxd, no speculation"]
        assert min(result["figures"].values()) > 0


def test_a_server_that_does_not_start_is_quoted(mlxd, tmp_path):
    assert "no config.json" in mlxd("bench", tmp_path, status=1).stderr


def test_a_speed_up_is_above_one_for_rates_and_for_times():
    figures = {
        "decode": {"a": 30.0, "b": 20.0},
        "cached": {"a": 10.0, "b": 40.0},
        "no-schema": {"a": 100.0},
        "schema": {"a": 96.0, "b": 50.0},
        "edit": {"b": 5.0},
    }
    *table, _, summary = markdown(figures, [Contender("a", []), Contender("b", [])]).splitlines()
    assert [row.split("|")[-2].strip() for row in table[2:]] == ["1.50x", "4.00x", "-", "1.92x", "-"]
    assert "-4.0% (a)" in summary
