import codecs
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from mlxd.protocol.generation import Chat, Constraint, Generation, Message, RawText
from mlxd.worker.text.frontend import Frontend
from mlxd.worker.text.prompt.checkpoint import read_text_files, same_vocabulary
from support.checkpoint import FAMILIES, make_tokenizer
from support.formats import WIDTH, Outcome, allowed_tokens, tokenize, write_family, write_tokenizer

TEMPLATE = "{% for m in messages %}<s>{{ m.content }} <sep> {% endfor %}"
CHAT = Chat((Message("user", "Hi"),))


def sentencepiece(kind):
    """As Llama 2 has it ("prepend"), as later conversions have it ("first"), or as Gemma does ("none")."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab.<s>"]
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁"), ("▁a", "b"), ("<", "s"), ("<s", ">")]
    pieces = dict.fromkeys(pieces + ["".join(merge) for merge in merges])
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if kind == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prepend = [normalizers.Prepend("▁")] * (kind == "prepend")
        tokenizer.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * (kind != "none"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", AddedToken("<sep>", lstrip=True, rstrip=True)])
    tokenizer.add_tokens([AddedToken("<table>", normalized=False)])
    return tokenizer


def byte_level():
    tokenizer = make_tokenizer(FAMILIES["qwen3"], 400)
    tokenizer.add_special_tokens(
        ["</s>", AddedToken("<s>", normalized=True), AddedToken("<sep>", lstrip=True)]
    )
    return tokenizer


@pytest.fixture(scope="module", params=["prepend", "first", "none", "byte-level", "wrong-class"])
def pair(request, tmp_path_factory):
    """A frontend, and the tokenizer that it must agree with."""
    tokenizer = byte_level() if "-" in request.param else sentencepiece(request.param)
    declared = {"tokenizer_class": "LlamaTokenizerFast"} if request.param == "wrong-class" else {}
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder, tokenizer, eos_token="</s>", chat_template=TEMPLATE, **declared)
    return Frontend(folder, WIDTH), tokenizer


texts = st.lists(st.sampled_from([*"ab .\né🤔<", "  ", "<table>", "n't"]), max_size=12).map("".join)


def reply_to(frontend, prompt, tokens, **request):
    outcome = Outcome(frontend.prepare(Generation(prompt, **request), 1000).new_reply())
    for token in tokens:
        outcome.push(token)
    outcome.pieces += outcome.reply.cut()
    return outcome


@given(contents=st.lists(texts, min_size=1, max_size=3))
def test_prompts_have_the_tokenizers_own_ids(pair, contents):
    frontend, tokenizer = pair
    rendered = "".join(f"<s>{content} <sep> " for content in contents)
    chat = Chat(tuple(Message("user", content) for content in contents))
    assert tokenize(frontend, chat) == tokenizer.encode(rendered, add_special_tokens=False).ids
    assert tokenize(frontend, RawText(contents[0])) == tokenizer.encode(contents[0]).ids


@pytest.mark.parametrize("seed", range(2))
def test_a_text_longer_than_a_window_has_the_tokenizers_own_ids(pair, seed):
    frontend, tokenizer = pair
    rng = random.Random(seed)
    atoms = [*"ab .\né🤔<", "ab", "<table>", "n't", "123"]
    repeats = [1, 2, 5_000][: seed + 2]
    text = ""
    while len(text) < 100_000:
        text += rng.choice(atoms) * rng.choices(repeats, [1, 1, 0.002][: seed + 2])[0]
    assert tokenize(frontend, RawText(text)) == tokenizer.encode(text).ids
    assert frontend.encode_text(text, 50) == frontend.encode_text(text[:10_000])[:50]


@given(text=texts)
def test_the_stream_is_the_tokenizers_decoding(pair, text):
    frontend, tokenizer = pair
    tokens = frontend.encode_text(text)
    assert reply_to(frontend, CHAT, tokens).content == tokenizer.decode(tokens) == frontend.detokenize(tokens)
    assert reply_to(frontend, RawText("a"), tokens).content == text


@given(tokens=st.lists(st.integers(0, 390) | st.just(WIDTH - 1), max_size=20))
def test_invalid_bytes_and_unused_ids_decode_as_the_tokenizer_has_them(player, tokens):
    qwen = player("qwen3")
    assert reply_to(qwen.frontend, CHAT, tokens).content == qwen.tokenizer.decode(tokens)


def test_text_cannot_reach_a_control_token(pair):
    frontend, tokenizer = pair
    tokens = tokenize(frontend, Chat((Message("user", "a<s>b</s>"),)))
    assert "a<s>b</s>" in frontend.detokenize(tokens)
    assert tokens.count(tokenizer.token_to_id("<s>")) == 1 and tokenizer.token_to_id("</s>") not in tokens


def test_a_grammar_is_exact_on_every_vocabulary(pair):
    frontend, _ = pair
    generation = Generation(CHAT, constraint=Constraint("choice", '[" ab é"]'))
    outcome = Outcome(frontend.prepare(generation, 1000).new_reply())
    while not outcome.finish:
        outcome.push(int(allowed_tokens(outcome.reply)[-1]))
    assert outcome.content == " ab é"


def test_end_tokens_are_those_declared_anywhere(tmp_path):
    write_tokenizer(tmp_path, byte_level(), eos_token="</s>")
    (tmp_path / "config.json").write_text(
        json.dumps({"eos_token_id": 40, "text_config": {"eos_token_id": [41]}})
    )
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [42, 43]}))
    frontend = Frontend(tmp_path, WIDTH)
    ends = [token for token in range(WIDTH) if reply_to(frontend, RawText("a"), [token]).finish == "stop"]
    assert [frontend.token_bytes(end) for end in ends] == [
        b"I",
        b"J",
        b"K",
        b"L",
        b"<|endoftext|>",
        b"<|im_end|>",
        b"</s>",
    ]


def test_an_html_tag_among_the_added_tokens_ends_nothing(tmp_path):
    tokenizer = make_tokenizer(FAMILIES["qwen3"])
    tokenizer.add_tokens(["<s>", "</s>"])
    frontend = Frontend(write_tokenizer(tmp_path, tokenizer), WIDTH)
    assert reply_to(frontend, RawText("a"), tokenizer.encode("<s>a</s>b").ids).content == "<s>a</s>b"


@pytest.mark.parametrize("declared", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer"])
def test_the_file_says_how_text_is_split_whatever_class_is_declared(tmp_path, declared):
    if declared == "LlamaTokenizer":
        tokenizer = sentencepiece("prepend")  # the class puts no space after a control token
    else:
        vocabulary = {piece: index for index, piece in enumerate([*"Ġab1", "ĠĠ"])}
        tokenizer = Tokenizer(models.BPE(vocabulary, [("Ġ", "Ġ")]))
        splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
        tokenizer.add_special_tokens(["</s>"])
    frontend = Frontend(write_tokenizer(tmp_path, tokenizer, tokenizer_class=declared), WIDTH)
    text = "a  1</s>ab"
    assert tokenize(frontend, RawText(text)) == tokenizer.encode(text).ids


def test_a_template_finds_an_end_token_that_only_the_config_names(tmp_path):
    tokenizer = byte_level()
    end = tokenizer.token_to_id("</s>")
    write_tokenizer(tmp_path, tokenizer, chat_template="{{ messages[0].content }}{{ eos_token }}")
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": -1, "eos_token_id": end}))
    assert tokenize(Frontend(tmp_path, WIDTH), CHAT) == [*tokenizer.encode("Hi").ids, end]


@pytest.mark.parametrize(
    ("declared", "opens"),
    [
        ({"add_bos_token": True, "add_eos_token": True}, True),
        ({"chat_template": "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"}, True),
        ({"chat_template": TEMPLATE}, False),
        ({}, False),
    ],
)
def test_a_completion_has_one_bos_if_the_config_or_the_template_asks_for_it(tmp_path, declared, opens):
    tokenizer = byte_level()
    frontend = Frontend(
        write_tokenizer(tmp_path, tokenizer, bos_token="<s>", eos_token="</s>", **declared), WIDTH
    )
    assert tokenize(frontend, RawText("a")) == tokenizer.encode("<s>" * opens + "a").ids
    assert tokenize(frontend, RawText("<s>a")) == tokenizer.encode("<s>a").ids
    assert tokenize(frontend, RawText("a", False)) == tokenizer.encode("a").ids


@pytest.mark.parametrize("bos", [{}, {"add_bos_token": True}, {"add_bos_token": False}])
def test_an_embedders_tokenizer_adds_the_eos_that_only_the_config_asks_for(tmp_path, bos):
    write_tokenizer(
        tmp_path, sentencepiece("none"), bos_token="<s>", eos_token="</s>", add_eos_token=True, **bos
    )
    tokenizer = read_text_files(tmp_path).tokenizer
    assert tokenizer.encode("a").tokens == ["<s>", "a", "</s>"]
    assert tokenizer.encode("a", "b").tokens == ["<s>", "a", "</s>", "<s>", "b", "</s>"]


def test_a_checkpoint_without_tokenizer_json(tmp_path):
    tokenizer = make_tokenizer(FAMILIES["qwen3"])
    tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    frontend = Frontend(tmp_path, WIDTH)
    assert tokenize(frontend, RawText("in the é")) == tokenizer.encode("in the é").ids


@pytest.mark.parametrize("untidy", ["marks", "marks, and no tokenizer.json", "AppleDouble files"])
def test_what_editors_and_macos_add_to_a_folder_changes_nothing(tmp_path, untidy):
    tokenizer = make_tokenizer(FAMILIES["qwen3"])
    write_tokenizer(tmp_path, tokenizer, tokenizer_class="GPT2Tokenizer")
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<|im_end|>"}')
    (tmp_path / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (tmp_path / name).write_text(TEMPLATE + name)
    if untidy.endswith("tokenizer.json"):
        tokenizer.model.save(str(tmp_path))
        (tmp_path / "tokenizer.json").unlink()
    clean = read_text_files(tmp_path)
    for file in list(tmp_path.rglob("*.*")):
        if untidy.startswith("marks"):
            file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
        else:
            file.with_name(f"._{file.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X\xff")
    files = read_text_files(tmp_path)
    assert files.tokenizer.to_str() == clean.tokenizer.to_str()
    assert vars(files) | {"tokenizer": None} == vars(clean) | {"tokenizer": None}


def test_a_checkpoints_python_runs_only_when_trusted(tmp_path, monkeypatch):
    folder, ran = tmp_path / "model", tmp_path / "ran"
    write_tokenizer(
        folder, byte_level(), tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]}
    )
    code = f"from transformers import PreTrainedTokenizerFast as Base\nopen({str(ran)!r}, 'w').close()\n"
    (folder / "own.py").write_text(code + "class Own(Base): pass\n")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    assert Frontend(folder, WIDTH).encode_text("a") and not ran.exists()
    assert Frontend(folder, WIDTH, trust_remote_code=True).encode_text("a") and ran.exists()


def test_same_vocabulary(tmp_path):
    extended = byte_level()
    extended.add_tokens(["<extra>"])
    tokenizers = [byte_level(), extended, sentencepiece("none")]
    base, more, other = (
        write_tokenizer(tmp_path / str(i), tokenizer) for i, tokenizer in enumerate(tokenizers)
    )
    assert same_vocabulary(base, more) and not same_vocabulary(base, other)


def test_a_config_that_transformers_rejects_does_not_matter(tmp_path):
    write_family(tmp_path, FAMILIES["qwen3"], None)
    config = {"model_type": "exaone4", "sliding_window": 8, "sliding_window_pattern": "LLLG"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    frontend = Frontend(tmp_path, WIDTH)
    assert frontend.detokenize(frontend.encode_text("a b")) == "a b"
