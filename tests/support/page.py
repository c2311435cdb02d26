"""Steps on the page, for Playwright."""

from playwright.sync_api import expect

KEY = "sesame-0123456789abcdef"
ODD_NAME = "<img src=x> & <b>co"
DESKTOP = {"width": 1280, "height": 720}
PHONE = {"width": 375, "height": 667}


def unlock(page, key=KEY):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")
    return page


def press(control):
    """Playwright waits before a click, but sends a key at once, even to a control that would ignore it."""
    expect(control).to_be_visible()
    expect(control).to_be_enabled()
    control.press("Enter")


def say(page, text):
    page.get_by_label("Message").fill(text)
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_enabled()
    page.keyboard.press("Enter")
    return page.locator(".reply").last
