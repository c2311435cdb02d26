"""Recordings, and tiny random checkpoints of the families that cannot be downloaded."""

import io
import json
import subprocess
from pathlib import Path

import av
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

RATE = 16_000
# By suffix: FFmpeg's names of the container and the codec.
FORMATS = {
    "wav": ("wav", "pcm_s24le"),
    "mp3": ("mp3", "mp3"),
    "m4a": ("ipod", "aac"),
    "ogg": ("ogg", "libopus"),
    "webm": ("webm", "libopus"),
    "flac": ("flac", "flac"),
    "flv": ("flv", "aac"),
    "mp4": ("mp4", "aac"),  # with video frames
}


def spoken(text: str, voice: str = "en-us") -> np.ndarray:
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    with av.open(io.BytesIO(subprocess.check_output(command))) as container:
        resample = av.AudioResampler("s16", "mono", RATE).resample
        return np.concatenate(
            [out.to_ndarray()[0] for frame in container.decode() for out in resample(frame)]
        )


def noise(seconds: float) -> np.ndarray:
    return np.random.default_rng(0).integers(-3000, 3000, int(seconds * RATE), np.int16)


def recorded(samples: np.ndarray | None, suffix: str = "wav", rate: int = 48_000) -> bytes:
    """In stereo, as a phone would save it."""
    data, (container_name, codec) = io.BytesIO(), FORMATS[suffix]
    with av.open(data, "w", container_name) as container:
        video = suffix == "mp4" and container.add_stream("mpeg4", 1, width=16, height=16)
        if samples is not None:
            stream = container.add_stream(codec, rate, layout="stereo")
            frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            container.mux(stream.encode(frame) + stream.encode(None))
        if video:
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            container.mux(video.encode(frame) + video.encode(None))
    return data.getvalue()


def parakeet(folder: Path) -> Path:
    from mlx_audio.stt.models.parakeet import Model

    vocabulary = ["▁a", "▁b", "▁c", "d", "e", "."]
    config = {
        "target": "nemo.collections.asr.models.rnnt_bpe_models.EncDecRNNTBPEModel",
        "model_defaults": {"tdt_durations": [2, 3, 4]},
        "preprocessor": {"sample_rate": RATE, "normalize": "per_feature", "window": "hann", "features": 16}
        | {"window_size": 0.025, "window_stride": 0.01, "n_fft": 512, "dither": 0.0},
        "encoder": {"feat_in": 16, "n_layers": 1, "d_model": 16, "n_heads": 2, "ff_expansion_factor": 2}
        | {"subsampling": "dw_striding", "subsampling_factor": 8, "subsampling_conv_channels": 4}
        | {"self_attention_model": "rel_pos", "conv_kernel_size": 3, "pos_emb_max_len": 500},
        "decoder": {
            "blank_as_pad": True,
            "vocab_size": 6,
            "prednet": {"pred_hidden": 8, "pred_rnn_layers": 1},
        },
        "joint": {"num_classes": 6, "vocabulary": vocabulary, "num_extra_outputs": 3}
        | {"jointnet": {"joint_hidden": 64, "activation": "relu", "encoder_hidden": 16, "pred_hidden": 8}},
        "decoding": {"model_type": "tdt", "durations": [2, 3, 4], "greedy": {"max_symbols": 10}},
    }
    mx.random.seed(0)
    return _save(folder, config, Model.from_config(config))


def qwen3_asr(folder: Path) -> Path:
    from mlx_audio.stt.models.qwen3_asr import Model, ModelConfig

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(
        ["<|audio_pad|>", "<|audio_start|>", "<|audio_end|>", "<|im_start|>", "<|im_end|>"]
    )
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    text = {"vocab_size": 261, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    thinker = {
        "audio_config": audio | {"output_dim": 16, "downsample_hidden_size": 2},
        "text_config": text | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8},
        "audio_token_id": 256,
    }
    config = {"model_type": "qwen3_asr", "thinker_config": thinker}
    mx.random.seed(0)
    _save(folder, config, Model(ModelConfig.from_dict(config)))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps({"feature_size": 128}))
    return folder


def _save(folder: Path, config: dict, model) -> Path:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    return folder
