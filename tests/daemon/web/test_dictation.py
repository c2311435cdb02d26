import re

import pytest
from playwright.sync_api import expect

from support.page import PHONE
from support.server import Server

# Makes `recorded` a promise that a recorder has been given 1.5 s of sound, which a clock cannot tell.
LISTEN = """() => {
    const start = MediaRecorder.prototype.start;
    window.recorded = new Promise((done) => {
        MediaRecorder.prototype.start = async function () {
            start.call(this);
            const track = this.stream.getAudioTracks()[0].clone();
            const sound = new MediaStreamTrackProcessor({ track }).readable.getReader();
            for (let seconds = 0; seconds < 1.5; ) seconds += (await sound.read()).value.duration / 1e6;
            done(track.stop());
        };
    });
}"""


def test_there_is_no_button_without_a_model_that_transcribes(page):
    expect(page.locator("#dictate")).to_be_hidden()


def test_dictated_words_follow_what_was_typed_and_outlast_a_lost_connection(visit, tmp_path):
    pytest.importorskip("av", reason="the audio extra is not installed")
    pytest.importorskip("mlx_audio", reason="the audio extra is not installed")
    from support.speech import parakeet

    with Server(tmp_path, parakeet(tmp_path / "parakeet")) as server:
        page = visit(server, viewport=PHONE)
        page.get_by_role("button", name="Dictate", exact=True).click()
        expect(page.locator("#dictation-error")).to_contain_text("Dictation failed")  # no permission

        page.context.grant_permissions(["microphone"])
        page.get_by_label("Message").fill("Typed")
        page.evaluate(LISTEN)
        page.get_by_role("button", name="Dictate", exact=True).click()
        expect(stop := page.get_by_role("button", name="Stop recording")).to_be_visible()
        assert page.locator("#send").bounding_box()["y"] == stop.bounding_box()["y"]
        page.evaluate("recorded")
        page.route("**/v1/audio/transcriptions", lambda route: route.abort(), times=1)
        stop.click()
        expect(page.locator("#dictation-error")).to_contain_text("connection to mlxd was lost")
        page.get_by_role("button", name="Transcribe again").click()
        expect(page.get_by_label("Message")).to_have_value(re.compile(r"Typed [a-e. ]+"))
        expect(page.locator("#dictation-error")).to_be_empty()
        expect(page.get_by_role("button", name="Discard")).to_be_hidden()
        page.reload()
        assert page.get_by_label("Message").input_value().startswith("Typed ")

        page.route("**/v1/audio/transcriptions", lambda route: route.abort())
        page.get_by_role("button", name="Dictate", exact=True).click()
        stop.click()
        page.get_by_role("button", name="Discard").press("Enter")
        expect(page.get_by_role("button", name="Dictate", exact=True)).to_be_focused()
        expect(page.locator("#dictation-error")).to_be_empty()
