"""What the pages show, in a real browser."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

import perdure
from perdure.formats import import_file
from perdure.testing import say
from tests.support.agents import die, killed
from tests.viewer import showcase

on_files = pytest.mark.parametrize("location", ["files"], indirect=True)

SAMPLES = Path(__file__).parent.parent / "samples"


def texts(page):
    return [text.strip() for text in page.locator(".turn > .prose").all_inner_texts()]


def turn_page(page, label):
    """False if there is no such page."""
    if found := page.get_by_role("link", name=label, exact=True).count():
        with page.expect_navigation():
            page.get_by_role("link", name=label, exact=True).click()
    return found


def test_a_transcript(store, url, page):
    session = showcase.waiting_for_approval(store)
    page.goto(url + "sessions")
    expect(page.locator("tbody tr")).to_contain_text(["waiting"])
    expect(page.locator("tbody tr")).to_contain_text("$0.0438")
    page.get_by_text("Cracked teapot").click()
    expect(page.locator(".prose strong")).to_have_text("7714")
    expect(page.locator(".prose td.right")).to_have_text(["$184.00", "$56.00"])
    for fold in (page.locator(f".fold.{kind}").first for kind in ("thinking", "call", "result")):
        expect(fold.locator("> div")).to_be_hidden()
        fold.locator("summary").click()
        expect(fold.locator("> div")).to_be_visible()
    expect(page.locator(".chart.tokens b")).to_have_text(f"{session.stats().usage.tokens:,}")
    expect(page.locator(".tree li")).to_have_count(3)
    page.locator(".tree").get_by_text("only a new lid").click()
    expect(page.locator(".found")).to_contain_text("only a new lid")
    expect(page.locator(".transcript")).not_to_contain_text("keep the cups")
    expect(page.locator(".tree .shown")).to_contain_text(["cracked lid", "only a new lid"])


@on_files
def test_an_image(store, url, page):
    store.session("s").append([perdure.image(b"<svg/>", "image/svg+xml"), showcase.DOT])
    for view in ("history", "context"):
        page.goto(f"{url}session?id=s&view={view}")
        expect(page.locator(".turn img")).to_have_js_property("naturalWidth", 1)
        expect(page.locator(".turn")).to_contain_text("not shown: image/svg+xml")


@on_files
@pytest.mark.parametrize("keep_from", [None, 20, 220])
def test_history_and_context_are_paged_with_no_gap(store, url, page, keep_from):
    session, said = store.session("s"), [f"m{n}" for n in range(230)]
    entries = session.extend(said)
    if keep_from:
        session.compact("summary", keep_from=entries[keep_from].id)
        said.append("summary")
    session.edit(entries[225].id, "edited")
    session.hide(entries[226].id)
    page.goto(f"{url}session?id=s")
    for wanted in ([*said, "edited"], [message.text for message in session.context()]):
        seen = texts(page)
        while turn_page(page, "Earlier"):
            seen = texts(page) + seen
        assert seen == wanted
        seen = texts(page)
        while turn_page(page, "Later"):
            seen += texts(page)
        assert seen == wanted
        turn_page(page, "What the model sees")


@on_files
def test_search_leads_to_the_message_even_on_a_branch_that_was_left(store, url, page):
    session = store.session("s")
    root = session.append("Hello")
    session.extend(["今天的天气很好", *(f"m{n}" for n in range(100))])
    session.move(root.id)
    session.append("Another way")
    page.goto(url)
    page.get_by_role("searchbox").fill("天气")
    page.keyboard.press("Enter")
    page.locator(".hit mark").click()
    expect(page.locator(".found")).to_contain_text("今天的天气很好")
    expect(page.locator(".found")).to_be_in_viewport()
    while turn_page(page, "Later"):
        pass
    assert texts(page)[-1] == "m99"


@on_files
def test_listings_are_paged_and_filtered(store, url, page):
    for n in range(55):
        store.session(f"s{n}").append("Hi")
    showcase.killed_in_a_tool(store)
    page.goto(url + "sessions")
    ids = page.locator("tbody code").all_inner_texts()
    assert turn_page(page, "Next") and not turn_page(page, "Next")
    assert ids + page.locator("tbody code").all_inner_texts() == [s.id for s in store.sessions()]
    turn_page(page, "interrupted")
    expect(page.locator("tbody code")).to_have_text(["ticket-4819"])


def test_a_timeline(store, url, page):
    showcase.flaky.add("prices")
    run = showcase.resumed_run(store)
    page.goto(url + "runs")
    page.get_by_text("weekly_report").click()
    story = ["started", "retrying", "attempt 2", "sleep", "cut off", "died", "resumed", "recovered"]
    expect(page.locator(".timeline .line")).to_contain_text(story)
    expect(page.locator(".chart.tokens b")).to_have_text(f"{run.info().tokens:,}")
    expect(page.locator(".chart.cost rect")).to_have_count(3)
    page.locator(".step summary", has_text="agent").first.click()
    page.get_by_role("link", name="Open its session").click()
    expect(page.locator(".transcript")).to_contain_text("Up 4%.")


@perdure.step(replay="safe")
def count(n: int) -> int:
    return die() if n == 250 and showcase.fatal else n


@perdure.workflow
def counting(steps: int) -> None:
    for n in range(steps):
        count(n)


@on_files
def test_a_long_run_is_paged_and_no_page_break_hides_a_crash(store, url, page):
    killed(lambda: (showcase.fatal.add(True), store.run(counting, 448, id="r")))
    page.goto(url + "run?id=r")
    expect(page.locator(".timeline .line").last).to_contain_text("nothing has resumed it")
    store.resume("r")
    page.reload()
    expect(page.locator(".event")).to_contain_text(["died", "resumed", "completed"])
    assert page.locator(".line").nth(1).inner_text().strip() == "the process died"
    seen = page.locator(".step .name").all_inner_texts()
    while turn_page(page, "Earlier"):
        seen = page.locator(".step .name").all_inner_texts() + seen
    assert [name.strip() for name in seen] == [f"count {n}" for n in range(448)]


def test_state_and_what_each_version_changed(store, url, page):
    board = showcase.board(store)
    page.goto(url + "states")
    page.get_by_text("job-board").click()
    owner = page.locator(".difference", has_text="jobs/j1/owner")
    expect(owner.locator("del, ins")).to_have_text(["null", '"worker-2"'])
    for key in ("jobs", "j1", "history"):
        turn_page(page, key)
    expect(page.locator("#document dd")).to_contain_text(["posted", "claimed"])
    for n in range(1, 39):
        with board.transaction() as draft:
            draft["open"] = n
    expect(page.locator(".difference ins")).to_have_text(["38"])
    seen = page.locator(".tree b").all_inner_texts()
    while turn_page(page, "Earlier"):
        seen += page.locator(".tree b").all_inner_texts()
    assert seen == [str(version) for version in reversed(board.versions())]
    expect(page.locator("#document dd")).to_have_text(["0", "{}"])


@on_files
def test_a_long_message_is_cut_short_with_a_way_to_the_rest(store, url, page):
    store.session("s").append(say("word " * 100_000 + "END"))
    page.goto(url + "session?id=s")
    assert len(page.content()) < 40_000
    page.get_by_text("Open all of it").click()
    expect(page.locator("body")).to_contain_text("word END")


@on_files
def test_every_imported_sample_can_be_shown(store, url, page):
    for file in sorted(SAMPLES.glob("*/*.jsonl")):
        import_file(store, file, id=file.stem)
    paths = ["", "sessions", "runs"]
    for each in store.sessions():
        paths += [f"session{page}id={each.id}" for page in ("?", "?view=context&", "-outline?")]
    paths += [f"run{page}?id={each.id}" for each in store.runs() for page in ("", "-spending")]
    assert store.runs()
    assert [path for path in paths if not page.request.get(url + path).ok] == []


@on_files
def test_a_failed_agent_says_how_to_try_again(store, url, page):
    def model(request):
        raise perdure.ModelError("The key has expired.")

    perdure.Agent(model).run(store.session("t"), "Hi")
    page.goto(url)
    expect(page.locator(".need")).to_contain_text("The key has expired.")
    expect(page.locator(".need .command")).to_contain_text("session resume --module FILE t")
