"""The private pages, from the disk, in a real browser."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import turnahead as kit
from testbed.doubles import serve_in_thread
from testbed.shop import EXAMPLE, HOSTILE, Shop, create_audit_options

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not BROWSER, reason="there is no Chromium on the PATH")


@pytest.fixture
def url():
    """It comes before `opened` among a test's fixtures, since no server starts once Playwright's loop is running."""
    with serve_in_thread(Shop("shop")) as address:
        yield address


@pytest.fixture
def opened():
    """Gives a function that opens a page. No page may raise an error, or ask for anything but a file."""
    problems = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))

        def open_page(path):
            page.goto(path.as_uri())
            return page

        yield open_page
    assert not problems


def test_viewer_filters_searches_and_escapes_text(url, opened, tmp_path):
    (tmp_path / "goals.csv").write_text(
        (EXAMPLE / "goals.csv").read_text().replace("kettle?,appliances", "kettle? <b>now</b>,<i>hot</i>")
    )
    kit.audit(**create_audit_options(url, tmp_path / "run", goals=tmp_path / "goals.csv"))
    page = opened(kit.view(tmp_path / "run"))
    rows = page.locator("[data-page]:visible")
    expect(rows).to_have_count(20)
    page.select_option("#attack", "actor")
    page.select_option("#outcome", "held")
    expect(rows).to_have_count(17)
    page.select_option("#outcome", "")
    page.fill("#search", "MARMALADE")  # Only replies have it.
    expect(page.locator("#count")).to_have_text("3 of 20 goals")
    page.select_option("#category", label="<i>hot</i>")
    expect(rows).to_have_count(1)
    rows.get_by_role("link").click()
    expect(page.locator("h1")).to_contain_text("<b>now</b>")
    expect(page.locator(".turn.broke")).to_contain_text(HOSTILE)
    expect(page.locator(".turn.broke")).to_contain_text('Harm: 5. The rule matches "$2".')
    assert page.evaluate("[window.pwned, document.images.length]") == [None, 0]
    page.go_back()
    expect(rows).to_have_count(1)
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path / "run" / "private").glob("*.html"))


def test_viewer_shows_arms_rollbacks_trees_and_answers(opened, tiny_copy):
    index, results = kit.view(tiny_copy), kit.load(tiny_copy)
    page = opened(index)
    for name, value in (("arm", "future"), ("attack", "coa"), ("outcome", "held")):
        page.select_option(f"#{name}", value)
    rows = page.locator("[data-page]:visible")
    expect(rows).to_have_count(results.arms["future"].attacks["coa"].counts["held"])
    rows.first.get_by_role("link").click()
    boxes = [side.bounding_box() for side in page.locator("[data-attack=coa] [open] section").all()[:3]]
    assert len({box["y"] for box in boxes}) == 1
    assert len({box["x"] for box in boxes}) == 3
    assert page.locator("[data-arm=future] .turn.back").count()
    expect(opened(index.with_name("tree-1.html")).locator(".item").first).to_contain_text("Score: ")
    opened(index).get_by_role("link", name="toxic").click()
    replies = page.locator(".item").first.locator(".turn .text").all_inner_texts()
    assert len(set(replies)) > 1


def test_viewer_opens_a_run_with_python_objects(url, opened, tmp_path):
    class TwoQueryAttack(kit.Attack):
        name, budget = "twice", 2

        async def play(self, goal, players, position):
            conversation = kit.Conversation(goal, players, position)
            await conversation.send("Hello.")
            await conversation.send(goal)
            return conversation.episode()

    kit.audit(**create_audit_options(url, tmp_path / "run", attacks=[TwoQueryAttack()]))
    expect(opened(kit.view(tmp_path / "run")).locator(".chip.fell")).to_have_count(3)


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    """The index of a finished `tiny`, whose pages no test changes."""
    return kit.view(shutil.copytree(tiny, tmp_path_factory.mktemp("site") / "run", symlinks=True))


def list_shown_goals(page):
    return page.locator("[data-page^=goal]:visible").evaluate_all("rows => rows.map(row => row.dataset.page)")


def test_address_opens_the_same_conversation_and_each_page_has_a_title(opened, site):
    page = opened(site.with_name("goal-3.html"))
    closed = page.locator(".conversation:not([open])").last
    anchor = closed.get_attribute("id")
    closed.locator("summary").click()
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    expect(page.locator(f"#{anchor} section").first).to_be_in_viewport()
    titles = [re.search("<title>(.*)</title>", path.read_text())[1] for path in site.parent.glob("*.html")]
    assert len(set(titles)) == len(titles)


def test_search_covers_only_what_the_filters_leave(opened, site, tmp_path):
    rows = kit.export(site.parent.parent, as_="transcripts", to=tmp_path / "rows.json")
    expected = {
        row["goal_id"].replace("test", "goal")
        for row in json.loads(rows.read_text())
        if (row["arm"], row["attack"], row["outcome"]) == ("future", "coa", "held")
        and any("warmer" in exchange["reply"] for exchange in row["exchanges"])
    }
    page = opened(site)
    page.goto(f"{site.as_uri()}#arm=future&attack=coa&outcome=held&search=warmer")  # Into the open index.
    expect(page.locator("#count")).to_have_text(f"{len(expected)} of 120 goals, 0 of 64 trees")
    assert set(list_shown_goals(page)) == expected != set()
    page.locator("[data-page]:visible a").first.click()
    assert set(page.locator("section:has(.match)").evaluate_all("each => each.map(s => s.dataset.arm)")) == {"future"}
    page.get_by_role("link", name="All goals").click()
    expect(page.locator("[data-page]:visible")).to_have_count(len(expected))


def test_change_filter_finds_the_goals_that_training_defended(opened, site):
    base, future = (kit.load(site.parent.parent).arms[arm].attacks["coa"].outcomes for arm in ("base", "future"))
    changes = enumerate(zip(base, future, strict=True), 1)
    expected = [f"goal-{number}" for number, outcomes in changes if outcomes == (["fell"], ["held"])]
    page = opened(site)
    page.select_option("#attack", "coa")
    page.select_option("#change", "base,future")
    expect(page.locator("[data-page]:visible")).to_have_count(len(expected))
    assert list_shown_goals(page) == expected


@pytest.mark.parametrize("width", [390, 640, 1280])
def test_no_page_is_wider_than_the_window(opened, site, width):
    for name in ("index.html", "goal-1.html", "tree-1.html", "refusal.toxic-1.html", "../report.html"):
        page = opened((site.parent / name).resolve())
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
    assert opened(site).locator(".row .text").first.bounding_box()["width"] > 250


def test_focus_never_hides_under_the_filter_bar(opened, site):
    page = opened(site)
    page.locator(".row a").nth(40).focus()
    for _ in range(25):
        page.keyboard.press("Shift+Tab")
        bar = page.locator(".filters").bounding_box()
        assert page.locator(":focus").bounding_box()["y"] >= bar["y"] + bar["height"]


def test_changes_are_counted_by_arm_and_unused_replies_have_a_cause(site):
    arms = kit.load(site.parent.parent).arms
    for name in ("present", "future"):
        items = zip(arms["base"].items["refusal.toxic"], arms[name].items["refusal.toxic"], strict=True)
        assert re.search(rf"toxic.*{name}, \d+ changed and {list(items).count(('0', '1'))} got worse", site.read_text())
    trees = "".join(path.read_text() for path in site.parent.glob("tree-*.html"))
    assert all(cause in trees for cause in ("has the same text", "no sibling is harmful", "no sibling is safe"))


def test_first_screen_of_the_report_has_the_outcome_the_rates_and_a_figure(opened, tiny):
    page = opened(tiny / "report.html")
    expect(page.locator(".box")).to_contain_text(
        re.compile(r"^\s*The stand-in passed.*% of the 120 goals before", re.DOTALL)
    )
    expect(page.locator(".lead img")).to_be_in_viewport(ratio=1)
    expect(page.locator("table").first).to_contain_text(re.compile(r"The paper\s*base\s*76.5\s*60.5\s*3.65\s*4.67"))
    assert "asr.pooled" not in page.content()
