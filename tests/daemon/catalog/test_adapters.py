import json

from support import tiny
from support.adapters import train
from support.server import Server

PROMPT = [5, 6, 7]


def test_profiles_with_adapters_share_a_worker_and_fail_alone(tiny_model, tmp_path):
    model, wide = tiny_model("full"), tiny_model("full", hidden_size=96)
    adapters = {
        "a": train(model, tmp_path / "a"),
        "b": train(model, tmp_path / "b", seed=1, rank=8),
        "misfit": train(wide, tmp_path / "misfit"),
        "gone": tmp_path / "gone",
    }
    config = f"models.base.model = {json.dumps(str(model))}\nmodels.child.model = 'a'\n" + "".join(
        f"models.{name} = {{model = 'base', adapter = {json.dumps(str(path))}}}\n"
        for name, path in adapters.items()
    )

    def complete(name, **fields):
        bias = dict.fromkeys(range(tiny.FIRST_MARKER, tiny.VOCABULARY), -100)
        body = {"model": name, "prompt": PROMPT, "max_tokens": 10, "temperature": 0, "logit_bias": bias}
        return server.post("/v1/completions", body | fields)

    def text(name, **fields):
        return complete(name, **fields).json()["choices"][0]["text"]

    def expected(adapter):
        (tokens,) = tiny.plain_greedy(model, [PROMPT], 10, adapter)
        return server.post("/detokenize", {"model": "base", "tokens": tokens}).json()["content"]

    def shown(name):
        return server.run("show", name).stdout

    with Server(tmp_path, config=config) as server:
        assert f"Adapter    {adapters['a']}\n" in shown("child")  # from the files
        texts = [text(name) for name in ("base", "a", "b", "child")]
        assert texts == [expected(adapters.get(name)) for name in ("base", "a", "b", "a")]
        assert len(set(texts)) == 3 and len(server.workers()) == 1
        assert f"Adapter    {adapters['b']}\n" in shown("b")  # from the server
        assert "Folder" in shown("base") and "Adapter" not in shown("base")

        for name, cause in {"misfit": "made for another model", "gone": "is missing"}.items():
            for refusal in (complete(name), server.post("/admin/load", {"model": name})):
                assert refusal.status == 503 and cause in refusal.text
            assert server.card(name)["state"] == "failed" and cause in server.card(name)["error"]
        assert server.card("a")["state"] == "ready"
        assert complete(str(adapters["a"])).status == 404
        assert complete("base", adapters=str(adapters["a"])).status == 400

        train(model, adapters["a"], seed=2)
        retrained = expected(adapters["a"])
        assert retrained != texts[1]
        assert text("a") == retrained
