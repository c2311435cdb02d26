"""A trained vision model, downloaded by its Hugging Face name and asked through the official SDKs."""

import json
import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from support.dialects import anthropic_client, ollama_client, openai_client, user
from support.server import Server
from support.vision import encoded

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What colour is the shape? Answer with one word."

pytestmark = pytest.mark.skipif(
    not os.environ.get("MLXD_TEST_SLOW"), reason="takes half a minute of CPU: set MLXD_TEST_SLOW=1"
)


def shape(colour, sides):
    image = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(image).regular_polygon((200, 200, 150), sides, fill=colour)
    return encoded(image)


@pytest.mark.timeout(1200)  # the first run downloads 510 MB
def test_it_names_the_colour_of_a_shape_through_each_sdk(tmp_path):
    # The model as released, but with one tile for an image in place of 17.
    (folder := tmp_path / "smolvlm").mkdir()
    for file in Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])).iterdir():
        if file.name == "preprocessor_config.json":
            settings = json.loads(file.read_text()) | {"do_image_splitting": False}
            (folder / file.name).write_text(json.dumps(settings))
        else:
            (folder / file.name).symlink_to(file)

    with Server(
        tmp_path, config=f'[models.smol]\nmodel = "{folder}"\ntemperature = 0\nmax_tokens = 3'
    ) as server:
        text = {"type": "text", "text": QUESTION}
        part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{shape('red', 40)}"}}
        completion = openai_client(server).chat.completions.create(model="smol", messages=user([part, text]))
        assert "red" in completion.choices[0].message.content.lower()

        source = {"type": "base64", "media_type": "image/png", "data": shape("blue", 4)}
        blocks = [{"type": "image", "source": source}, text]
        message = anthropic_client(server).messages.create(model="smol", messages=user(blocks), max_tokens=3)
        assert "blue" in message.content[0].text.lower()

        turn = {"role": "user", "content": QUESTION, "images": [shape("green", 3)]}
        assert "green" in ollama_client(server).chat("smol", [turn]).message.content.lower()
