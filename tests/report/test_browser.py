"""The pages in Chromium."""

import shutil

import pytest
from helpers import build_mlp, generate_clusters

import sharpscape
from sharpscape.report.tables import Results
from sharpscape.report.writer import write_report
from tests.report.generated import generate_study

CLIPPED_TABLE_COUNT = (
    "[...document.querySelectorAll('.wide')].filter((d) => d.scrollWidth > d.clientWidth).length"
)


@pytest.fixture
def page():
    """An offline browser page. The test fails on a script error or a network request."""
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("needs Chromium")
    errors = []

    def record_console_error(message):
        if message.type == "error":
            errors.append(message.text)

    def record_network_request(request):
        if not request.url.startswith(("file:", "data:", "blob:")):
            errors.append(request.url)

    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--enable-unsafe-swiftshader"])
        page = browser.new_page(viewport={"width": 1280, "height": 720}, offline=True)
        page.on("console", record_console_error)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", record_network_request)
        yield page
        assert not errors


def test_report_page_loads_sorts_and_fits_with_400_runs(page, tmp_path):
    write_report(Results.from_record(generate_study(100, 4), tmp_path), tmp_path)
    page.goto((tmp_path / "report.html").as_uri())

    for selector in ("#verdict .sentences", "#verdict img"):
        box = page.locator(selector).bounding_box()
        assert box["y"] + box["height"] <= page.viewport_size["height"]
    assert page.evaluate(
        "[...document.querySelectorAll('nav a')].every((a) => document.querySelector(a.hash))"
    )
    image_widths = page.evaluate("[...document.images].map((image) => image.naturalWidth)")
    assert len(image_widths) > 4
    assert all(image_widths)
    for is_descending in (False, True):
        page.locator("#runs th", has_text="Sharpness").click()
        values = [
            float(text.rstrip("†")) for text in page.locator("#runs td:nth-child(2)").all_text_contents()
        ]
        assert len(values) == 400
        assert values == sorted(values, reverse=is_descending)
    page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
    for media, width in (("screen", 1200), ("print", 700)):  # a laptop, and A4 within its margins
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(CLIPPED_TABLE_COUNT) == 0


def test_interactive_surface_renders_offline(page, tmp_path):
    sharpscape.landscape(build_mlp(), *generate_clusters(50), points=5).plot(tmp_path / "surface.html")
    page.goto((tmp_path / "surface.html").as_uri())
    assert page.wait_for_selector(".gl-container canvas").is_visible()
