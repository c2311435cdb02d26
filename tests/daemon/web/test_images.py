"""Pasting and attaching files on the page, and `mlxd chat --image`."""

import base64
import io
import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from playwright.sync_api import expect

from mlxd.daemon.cli import main
from mlxd.daemon.cli.question import read_typed_paths
from support.page import say
from support.server import Server
from support.vision import encoded, sample_image

SEND_FILE = """(target, [kind, name, data]) => {
  const transfer = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
  transfer.items.add(new File([bytes], name, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
  target.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


@pytest.fixture(scope="module")
def seeing(tmp_path_factory, vision_model, echo_folders):
    # Greedy, as a sampled reply may end at its first token, and then has no speed to show.
    config = f'[models.seer]\nmodel = "{vision_model("qwen3-vl")}"\nmax_tokens = 4\ntemperature = 0'
    config += f'\n[models.reader]\nmodel = "{echo_folders["qwen3"]}"'
    with Server(tmp_path_factory.mktemp("seeing"), config=config) as server:
        yield server


def test_pasted_and_dropped_images_are_sent_and_a_refused_one_is_named(visit, seeing):
    page, pasted, dropped = visit(seeing), encoded(sample_image(1)), encoded(sample_image(2))
    expect(page.get_by_role("button", name="Attach")).to_be_visible()
    page.get_by_label("Message").evaluate(SEND_FILE, ["paste", "pasted.png", pasted])
    page.locator("#transcript").evaluate(SEND_FILE, ["drop", "dropped.png", dropped])
    page.locator("#transcript").evaluate(SEND_FILE, ["drop", "damaged.png", dropped[:100]])
    expect(say(page, "Compare.").locator(".error")).to_contain_text("Could not process damaged.png")

    page.get_by_role("button", name="Edit").click()
    page.get_by_role("button", name="Remove damaged.png").click()
    with page.expect_request("**/chat/completions") as sent:
        expect(say(page, "Compare.").locator(".speed")).to_contain_text("tokens/s")
    *images, text = sent.value.post_data_json["messages"][0]["content"]
    assert [image["image_url"]["url"].partition(",")[2] for image in images] == [pasted, dropped]
    assert text == {"type": "text", "text": "Compare."}
    widths = "(all) => Promise.all(all.map((image) => image.decode().then(() => image.naturalWidth)))"
    assert page.locator(".question img").evaluate_all(widths) == [60, 60]
    expect(page.locator("#attachments")).to_be_hidden()


def test_a_photo_is_scaled_down_and_a_text_model_says_what_it_cannot_read(visit, seeing, tmp_path):
    noise = np.random.RandomState(0).randint(32, 224, (3000, 4000), np.uint8)
    Image.fromarray(noise).save(photo := tmp_path / "photo.jpg", quality=98)
    (notes := tmp_path / "notes.txt").write_text("Some notes")
    (broken := tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4")
    page = visit(seeing)
    page.get_by_label("Model", exact=True).select_option("reader")
    page.locator("#picker").set_input_files([photo, notes])
    expect(page.locator("#composer")).to_contain_text("reader reads only text. Remove the image")
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_disabled()
    page.get_by_label("Model", exact=True).select_option("seer")
    with page.expect_request("**/chat/completions") as sent:
        expect(say(page, "What?").locator(".speed")).to_contain_text("tokens/s")
    image, file, _ = sent.value.post_data_json["messages"][0]["content"]
    data = base64.b64decode(image["image_url"]["url"].partition(",")[2])
    assert Image.open(io.BytesIO(data)).size == (2048, 1536) and 5 * len(data) < photo.stat().st_size
    assert file["file"] == {"filename": "notes.txt", "file_data": "data:text/plain;base64,U29tZSBub3Rlcw=="}
    page.locator("#picker").set_input_files(broken)
    expect(say(page, "And?").locator(".error")).to_contain_text("broken.pdf")
    page.get_by_label("Model", exact=True).select_option("reader")
    expect(page.locator("#composer")).to_contain_text("will not see the earlier images")


def test_the_command_line_sends_images(seeing, tmp_path):
    sample_image(1).save(file := tmp_path / "Screenshot 1.png")

    def prompt_tokens(*options):
        arguments = ["chat", "--url", seeing.url, "--json", *options, "seer", "What?"]
        result = CliRunner().invoke(main, arguments, env={"MLXD_HOME": str(tmp_path)})
        return json.loads(result.stdout)["usage"]["prompt_tokens"]

    assert prompt_tokens("--image", str(file), "--image", str(file)) == prompt_tokens() + 2 * (24 + 2)
    for typed in (str(file), str(file).replace(" ", "\\ ") + " ", f"'{file}'"):
        (part,) = read_typed_paths(typed)
        assert part["image_url"]["url"].partition(",")[2] == encoded(sample_image(1))
