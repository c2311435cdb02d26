"""Speech to text, through OpenAI's SDK and the command line."""

import http.client
import io
import json
import os
import re
import shutil
import signal
import socket
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import openai
import pytest

pytest.importorskip("av", reason="the audio extra is not installed")
pytest.importorskip("mlx_audio", reason="the audio extra is not installed")

import mlx.core as mx
import mlx.nn as nn
from huggingface_hub import snapshot_download
from mlx.utils import tree_flatten
from mlx_audio.stt.models.whisper import Model, ModelConfig

from mlxd.daemon.api.upload import _store
from mlxd.daemon.cli.client import Form
from mlxd.daemon.config.schema import Config
from mlxd.protocol.errors import RequestError
from mlxd.worker.model.hooks.speech import _with_weights, load_transcriber
from mlxd.worker.services.transcription.recording import Recording
from support import speech
from support.pacing import PACED, paused
from support.server import Server, wait_until
from support.speech import RATE, noise, recorded, spoken

SHORT = recorded(noise(2))


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Path:
    root = tmp_path_factory.mktemp("speech")
    speech.parakeet(root / "parakeet")
    speech.qwen3_asr(root / "qwen")
    return root


@pytest.fixture(scope="module")
def server(tmp_path_factory, folder):
    config = f'model_folders = ["{folder}"]\nmax_body = "100kB"\nmax_upload = "40MB"\nfallback = "parakeet"'
    with Server(tmp_path_factory.mktemp("server"), config=config, env=PACED) as server:
        yield server


@pytest.fixture(scope="module")
def audio(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).audio


@pytest.fixture(scope="module")
def long() -> bytes:
    return recorded(noise(200), rate=RATE)


@pytest.fixture(scope="module")
def whisper(server, folder) -> str:
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    try:
        path = snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"openai/whisper-tiny cannot be downloaded: {error}")
    shutil.copytree(path, folder / "whisper", copy_function=lambda old, new: os.symlink(old, new))
    wait_until(lambda: "whisper" in [model["id"] for model in server.get("/v1/models").json()["data"]])
    return "whisper"


def transcribe(audio, file: bytes = SHORT, model: str = "whisper-1", **options):
    return audio.transcriptions.create(file=("a", file), model=model, **options)


def is_clean(server: Server) -> bool:
    return not server.status()["requests"] and not any((server.home / "uploads").iterdir())


@pytest.mark.parametrize("suffix", speech.FORMATS)
def test_each_container_gives_its_sound_from_any_position(suffix, tmp_path):
    tone = (8000 * np.sin(np.arange(3 * RATE) * 2 * np.pi * 440 / RATE)).astype(np.int16)
    (path := tmp_path / "upload").write_bytes(recorded(tone, suffix))
    whole = Recording(str(path)).read(0, 4 * RATE)
    assert len(whole) == pytest.approx(len(tone), abs=RATE / 10)
    assert np.abs(np.fft.rfft(whole[RATE : 2 * RATE])).argmax() == 440
    resumed = Recording(str(path))
    for start in (RATE + 7, RATE + 900, 2 * RATE + 5, len(whole)):
        assert np.array_equal(resumed.read(start, RATE), whole[start : start + RATE])


def test_joined_and_cut_off_files_give_what_they_hold(tmp_path):
    joined = recorded(noise(2), "mp3") + recorded(noise(2), "mp3", 22_050)
    for data, seconds in [(joined, 4), (SHORT[: len(SHORT) // 2], 1)]:
        (path := tmp_path / "upload").write_bytes(data)
        assert len(Recording(str(path)).read(0, 9 * RATE)) / RATE == pytest.approx(seconds, abs=0.3)


@pytest.mark.parametrize("tracks", [3, 6])
def test_every_track_of_a_field_recorder_is_heard(tracks, tmp_path):
    for track in np.eye(tracks, dtype=np.int16):
        with wave.open(path := str(tmp_path / "upload"), "wb") as file:
            file.setparams((tracks, 2, RATE, 0, "NONE", ""))
            file.writeframes(np.outer(noise(1), track).tobytes())
        assert Recording(path).read(0, RATE).std() > 0.005


def test_an_upload_cannot_name_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("private.wav").write_bytes(SHORT)
    Path("upload").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(RequestError, match="not a recording"):
        Recording("upload").read(0, RATE)


@pytest.mark.parametrize("model", ["parakeet", "qwen"])
def test_every_format_has_the_same_words(server, audio, model):
    verbose = transcribe(audio, model=model, response_format="verbose_json")
    assert verbose.text and verbose.duration == pytest.approx(2, abs=0.01)
    assert "".join(segment.text for segment in verbose.segments).lstrip() == verbose.text
    assert transcribe(audio, model=model).text == verbose.text
    assert server.card(model)["kind"] == "transcribe"
    if model == "parakeet":
        assert transcribe(audio, response_format="text") == verbose.text + "\n"
        cue = r"00:00:0\d{0}\d{{3}} --> 00:00:0\d{0}\d{{3}}\n.+\n\n"
        assert re.fullmatch(rf"(\d+\n{cue.format(',')})+", transcribe(audio, response_format="srt"))
        assert re.fullmatch(rf"WEBVTT\n\n({cue.format('[.]')})+", transcribe(audio, response_format="vtt"))
        timed = transcribe(audio, response_format="verbose_json", timestamp_granularities=["word"])
        assert "".join(word.word for word in timed.words) == verbose.text.replace(" ", "")


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"file": b"junk" * 999}, 400, "not a recording"),
        ({"file": b"junk" * 999, "stream": True}, 400, "not a recording"),
        ({"file": b""}, 400, "empty"),
        ({"file": recorded(None, "mp4")}, 400, "no sound"),
        ({"file": bytes(41_000_000)}, 413, "limit of 40000000"),
        ({"prompt": "x" * 20_000}, 413, "prompt is over"),
        ({"prompt": "names"}, 400, "does not support a prompt"),
        ({"language": "Klingon"}, 400, "not known"),
        ({"response_format": "diarized_json"}, 400, "response_format"),
        ({"response_format": "srt", "stream": True}, 400, "only text"),
        ({"include": ["logprobs"]}, 400, "not supported"),
    ],
)
def test_bad_requests_are_told_the_cause(server, audio, options, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as refusal:
        transcribe(audio, **options)
    assert refusal.value.status_code == status
    wait_until(lambda: is_clean(server))


@pytest.mark.parametrize("language", ["nb-NO", "fil_PH", "jv", "iw-IL", "in_ID", "Norwegian", "Filipino"])
def test_a_language_is_known_by_the_code_that_a_phone_gives_it(audio, language):
    assert transcribe(audio, language=language).text


@pytest.mark.parametrize(("given", "name", "code"), [("fil-PH", "Filipino", "tl"), ("de", "German", "de")])
def test_qwen3_asr_is_told_a_language_by_its_own_name(folder, monkeypatch, given, name, code):
    transcriber = load_transcriber(folder / "qwen")
    monkeypatch.setattr(transcriber.model, "generate", generate := Mock(wraps=transcriber.model.generate))
    request = SimpleNamespace(
        language=given, prompt="", temperature=0, position=SimpleNamespace(language=None)
    )
    assert transcriber.transcribe(np.zeros(RATE, np.float32), request)[1] == code
    assert generate.call_args.kwargs["language"] == name


def test_a_tag_that_is_not_utf_8_does_no_harm(audio):
    tagged = SHORT.replace(b"Lavf", "Café".encode("latin-1"), 1)
    assert tagged != SHORT and transcribe(audio, tagged).text == transcribe(audio, SHORT).text


def test_silence_is_an_empty_transcript(server, audio, tmp_path):
    (path := tmp_path / "silence").write_bytes(recorded(np.zeros(40 * RATE, np.int16), "flac", RATE))
    reply = transcribe(audio, path.read_bytes(), language="auto")
    assert (reply.text, reply.usage.seconds) == ("", 40)
    result = server.run("run", "parakeet", str(path))
    assert (result.stdout, result.stderr) == ("", "No speech was heard.\n")


def test_the_list_of_models_says_that_they_take_audio(server):
    assert server.get("/v1/models/parakeet").json()["architecture"]["input_modalities"] == ["audio"]


def test_only_small_uploads_are_stored_on_a_nearly_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=10**9))
    with (tmp_path / "upload").open("wb") as file:
        _store(bytes(60_000), file, config := Config(max_body=100_000))
        with pytest.raises(RequestError, match="nearly full"):
            _store(bytes(60_000), file, config)
        assert file.tell() == 60_000


def test_a_window_ends_in_a_pause(audio):
    samples = noise(31)
    samples[26 * RATE : 27 * RATE] //= 50
    first, second, _ = transcribe(audio, recorded(samples, rate=RATE), stream=True)
    assert 26 < first.seconds < 27 and second.seconds == 31


def test_a_killed_worker_changes_no_word(server, audio, long):
    expected = transcribe(audio, long).text
    with paused(server, after="Transcribed"):
        first = next(stream := transcribe(audio, long, stream=True))
        os.kill(server.card("parakeet")["pid"], signal.SIGKILL)
    *others, done = stream
    assert "".join(event.delta for event in (first, *others)) == done.text == expected
    wait_until(lambda: re.search("transcribe .* resumes=1", server.output()))


def test_a_short_recording_overtakes_a_long_one_which_stops_with_its_client(server, audio):
    long = recorded(noise(600), rate=8000)
    with ThreadPoolExecutor() as clients, paused(server, after="Transcribed"):
        stream, short = transcribe(audio, long, stream=True), clients.submit(transcribe, audio)
        wait_until(lambda: len(server.status()["requests"]) == 2)
        with paused(server, after="last=True"):
            assert short.result().text
            assert [request["operation"] for request in server.status()["requests"]] == ["transcribe"]
            stream.close()
            wait_until(lambda: not server.status()["requests"])
    wait_until(lambda: is_clean(server) and not server.card("parakeet")["stats"]["running"])
    wait_until(lambda: re.search("transcribe .* outcome=cancelled", server.output()))


def test_a_client_that_leaves_before_a_whole_reply_stops_it(server, long):
    cancelled = server.output().count("outcome=cancelled")
    form = Form(io.BytesIO(long), model="parakeet")
    with paused(server, after="Transcribed"):
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
            client.request("POST", "/v1/audio/transcriptions", form, {"Content-Type": form.content_type})
            wait_until(lambda: server.status()["requests"])
        wait_until(lambda: is_clean(server) and server.output().count("outcome=cancelled") > cancelled)


def test_an_abandoned_upload_is_removed(server):
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(
            b"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n"
            b"Content-Type: multipart/form-data; boundary=b\r\n\r\n--b\r\n"
        )
        wait_until(lambda: any(server.home.glob("uploads/*")))
    wait_until(lambda: is_clean(server))


def test_run_prints_the_transcript(server, audio, tmp_path):
    (path := tmp_path / "a memo.wav").write_bytes(SHORT)
    expected = transcribe(audio).text
    assert server.run("run", "parakeet", str(path)).stdout == expected + "\n"
    assert json.loads(server.run("run", "parakeet", str(path), "--json").stdout)["text"] == expected
    assert "No such file" in server.run("run", "parakeet", "absent.wav").stderr


def test_a_checkpoint_runs_no_code_and_needs_all_its_weights(folder, tmp_path):
    copy = shutil.copytree(folder / "qwen", tmp_path / "copy")
    (copy / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = json.loads((copy / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}
    (copy / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8-sig")
    load_transcriber(copy)
    assert not (tmp_path / "ran").exists()
    weights = mx.load(str(folder / "qwen/model.safetensors"))
    del weights["model.norm.weight"]
    mx.save_safetensors(str(copy / "model.safetensors"), weights)
    with pytest.raises(ValueError, match=r"lacks 1 of its weights, such as model\.norm"):
        load_transcriber(copy)


@pytest.mark.parametrize(("mode", "global_scale"), [("affine", 1), ("mxfp4", 1), ("nvfp4", 3)])
def test_a_quantized_whisper_computes_what_was_saved(tmp_path, mode, global_scale):
    sizes = {"state": 64, "head": 2, "layer": 1, "ctx": 4}
    config = {f"n_{part}_{name}": size for part in ("audio", "text") for name, size in sizes.items()}
    saved, fresh = (Model(ModelConfig(n_mels=8, n_vocab=8, **config), mx.float32) for _ in range(2))
    nn.quantize(saved, mode=mode)
    weights = dict(tree_flatten(saved.parameters()))
    if global_scale != 1:
        weights["decoder.blocks.0.attn.key.weight_scale_2"] = mx.array(float(global_scale))
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights)
    x = mx.arange(64.0)[None]
    result, plain = (each.decoder.blocks[0].attn.key(x) for each in (_with_weights(fresh, tmp_path), saved))
    assert mx.allclose(result, global_scale * plain, atol=1e-3)


def test_whisper_loses_no_word_of_speech_that_begins_at_a_window_s_end(audio, whisper):
    sound = spoken("The president will visit the university tomorrow.")
    samples = np.concatenate([np.zeros(int(28.7 * RATE), np.int16), sound])
    assert "will visit" in transcribe(audio, recorded(samples), whisper, language="en").text


def test_whisper_hears_a_sentence_once_though_a_window_cuts_it(audio, whisper):
    samples = np.zeros(33 * RATE, np.int16)
    sentences = {
        0: "Good morning to all of you.",
        22: "My sister opened the window.",
        29: "What is the capital of France?",
    }
    for second, text in sentences.items():
        samples[second * RATE :][: len(sound)] = (sound := spoken(text))
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    reply = transcribe(audio, recorded(samples, "webm"), whisper, language="en-US", **options)
    assert reply.language == "english"
    assert [reply.text.count(words) for words in ("morning", "window", "is the capital of")] == [1, 1, 1]
    capital = next(word for word in reply.words if word.word == "capital")
    assert 29 < capital.start < capital.end < 31
