"""Checkpoints whose tokenizer is Python code, as Kimi's is, and tokenizer files that are broken."""

import base64
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from mlxd.protocol.generation import Chat, Message, RawText
from mlxd.worker.text.frontend import Frontend
from mlxd.worker.text.prompt.checkpoint import read_text_files
from support.checkpoint import FAMILIES, make_tokenizer
from support.formats import WIDTH, tokenize, write_tokenizer

# Unlike GPT-4's pattern, it splits at capitals and between Han and Latin, and keeps "'t" with its word.
CODE = r"""
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer

PATTERN = r"\p{Han}+| ?\p{Lu}*[\p{L}&&[^\p{Han}\p{Lu}]]+(?:'t)?| ?\p{Lu}+|\p{N}{1,2}|\s+|[^\s\p{L}\p{N}]+"

class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, **options):
        self.vocab_file = vocab_file
        special = {token.content: index for index, token in options["added_tokens_decoder"].items()}
        ranks = load_tiktoken_bpe(vocab_file)
        self.model = tiktoken.Encoding("own", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
        self.ids = {piece.hex(): index for piece, index in ranks.items()} | special
        super().__init__(**options)

    vocab_size = property(lambda self: self.model.n_vocab)

    def get_vocab(self):
        return dict(self.ids)

    def _tokenize(self, text):
        return [self.model.decode_single_token_bytes(token).hex() for token in self.model.encode(text)]

    def _convert_token_to_id(self, token):
        return self.ids[token]
"""
MERGED = ["ab", "aB", "'t", "n'", "n't", "12", "123", " a", "  ", b"\xe4\xb8", "世", "世a"]
ADDED = {270: "[BOS]", 271: "[EOS]", 272: "<|im_end|>", 273: "<|im_user|>", 280: "<think>"}


def write_kimi(folder, merged=MERGED, code=CODE):
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [piece.encode() if isinstance(piece, str) else piece for piece in merged]
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "own.py").write_text(code)
    config = {
        "auto_map": {"AutoTokenizer": ["own.Own", None]},
        "tokenizer_class": "Own",
        "added_tokens_decoder": {i: {"content": text, "special": i < 280} for i, text in ADDED.items()},
        "additional_special_tokens": ["<|im_end|>", "<|im_user|>"],
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module", autouse=True)
def scratch_modules(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        modules = tmp_path_factory.mktemp("modules")
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
        yield


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    folder = write_kimi(tmp_path_factory.mktemp("kimi"))
    frontend = Frontend(folder, WIDTH, trust_remote_code=True)
    return frontend, AutoTokenizer.from_pretrained(folder, trust_remote_code=True).model


@given(st.lists(st.sampled_from([*"aBb 123世\né", "n't", *ADDED.values()]), max_size=12).map("".join))
def test_a_tiktoken_checkpoint_has_its_own_ids(kimi, text):
    frontend, own = kimi
    tokens = tokenize(frontend, RawText(text))
    assert tokens == own.encode(text, allowed_special="all")
    assert frontend.detokenize(tokens) == text


def test_its_special_tokens_keep_their_declared_ids_and_kinds(tmp_path, kimi):
    assert tokenize(kimi[0], Chat((Message("user", "ab"),))) == [273, 256, 272]
    files = read_text_files(write_kimi(tmp_path), trust_remote_code=True)
    added = files.tokenizer.get_added_tokens_decoder()
    assert (files.declared_ends, added[273].special, added[280].special) == ({271}, True, False)


def test_a_replaced_vocabulary_is_read_anew(tmp_path):
    for merged, ids in [(["ab"], [256]), (["xy", "ab"], [257])]:
        assert read_text_files(write_kimi(tmp_path, merged), True).tokenizer.encode("ab").ids == ids


def test_a_tokenizer_that_cannot_be_reproduced_is_refused(tmp_path):
    write_kimi(tmp_path, code=CODE.replace("encode(text)", "encode(text.lower())"))
    with pytest.raises(ValueError, match="cannot reproduce Own, which encodes"):
        read_text_files(tmp_path, trust_remote_code=True)


def test_untrusted_code_is_not_replaced_by_a_guess(tmp_path):
    with pytest.raises(ValueError, match="set trust_remote_code"):
        read_text_files(write_kimi(tmp_path))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b'{"version": "1.0" "model"'),
        ("tokenizer.json", b"{}"),
        ("tokenizer.json", b""),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n"),
        ("tokenizer_config.json", b"{"),
        ("special_tokens_map.json", b"{,}"),
        ("additional_chat_templates/tool_use.jinja", b"\x00\x05\x16\x07\xb0"),
        ("chat_template.jinja", b"\xff\xfe{\x00"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, content):
    write_tokenizer(tmp_path, make_tokenizer(FAMILIES["qwen3"]))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path / name} cannot be loaded")):
        read_text_files(tmp_path)
