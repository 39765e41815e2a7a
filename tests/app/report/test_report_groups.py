"""The report's groups in a real browser: searching them, moving among them, and keeping the reader's choices."""

import pytest

from tests.app.episodes import MARKUP
from tests.app.report.tab import END, ENTER, HOME, LEFT, RIGHT, TAB

SEARCH = "#groups input[type=search]"
SLIDER = "#groups input[type=range]"
GO_TO = "[aria-label='Go to step']"
RUN = "select[aria-label=Run]"
KIND = "select[aria-label=Kind]"
FILTER = "select[aria-label=Filter]"
SCOPE = "select[aria-label='Search in']"
CHOSEN = ".pick[aria-pressed=true]"
COUNT = "#groups .count"


def listed_steps(tab):
    return {int(text.rpartition(" ")[2]) for text in tab.each(".pick small")}


def test_browsing_groups(tab, page):
    tab.open(page("45"))
    assert "These groups are a sample: the run logs up to 4 of each step" in tab.one("#groups .sample")
    assert tab.each(".rollout pre") == ["The answer of step 45", "the wrong one"]
    assert tab.each(".advantage b") == ["+0.5", "\N{MINUS SIGN}0.5"]
    tab.focus(SLIDER)
    tab.press(HOME, RIGHT)
    assert (tab.one("output"), tab.each(".rollout pre")[0]) == ("Step 2", "The answer of step 2")
    tab.choose(FILTER, "Grader failed")
    assert (tab.one(COUNT), tab.each(".pick")) == ("No group matches.", [])


@pytest.mark.parametrize(
    "narrow",
    [lambda tab: tab.type(SEARCH, "the"), lambda tab: tab.choose(FILTER, "Rewards differ")],
    ids=["search", "filter"],
)
def test_matches_come_from_all_steps_and_the_slider_moves_through_them(tab, page, narrow):
    tab.open(page("45"))
    narrow(tab)
    assert tab.one(COUNT).startswith("135 of 180 groups match, at 45 of 45 steps.")
    assert listed_steps(tab) == set(range(1, 46))
    tab.focus(SLIDER)
    tab.press(HOME)
    assert tab.each(".rollout pre")[0] == "The answer of step 1"
    assert tab.one(CHOSEN, "node.getBoundingClientRect().left") > 0


def test_matches_beyond_the_list_are_reached_too(tab, page):
    tab.open(page("29"), fragment="#search=the")
    assert "The list holds 301 to 319" in tab.one(".place")
    tab.focus(CHOSEN)
    tab.press(HOME)
    assert "Match 1 of 319. The list holds 1 to 300" in tab.one(".place")
    assert tab.has_focus(CHOSEN)


@pytest.mark.parametrize("typed", ["wait", "wait ", "  WAIT"])
def test_a_search_is_highlighted_and_counted(tab, page, typed):
    tab.open(page("45"))
    tab.type(SEARCH, typed)
    assert tab.each("mark") == ["Wait"]
    assert tab.one(COUNT) == "135 of 180 groups match, at 45 of 45 steps. The text is in 1 response."


def test_searching_responses_alone_shows_the_match_in_a_long_one(tab, page):
    tab.open(page("45"))
    tab.choose(SCOPE, "In responses only")
    tab.type(SEARCH, "wait")
    assert tab.one(COUNT).startswith("1 of 180 groups matches, at 1 of 45 steps.")
    assert tab.each("mark") == tab.each(".rollout:first-of-type mark") == ["Wait"]
    tab.press(*", no (a+b)")
    assert tab.one("mark") == "Wait,\nno (a+b)"
    block = tab.box(".rollout:first-of-type pre")
    assert block["top"] < tab.one("mark", "node.getBoundingClientRect().top") < block["bottom"]
    tab.choose(SCOPE, "In prompts only")
    assert tab.one(COUNT) == "No group matches."


def test_a_search_points_to_matches_among_the_held_out_groups(tab, page):
    tab.open(page("45"), fragment="#search=unseen")
    assert tab.one(COUNT) == "No group matches. The held-out groups have 6 matches."


def test_every_menu_keeps_the_focus(tab, page):
    tab.open(page("45", "15"))
    labels = tab.each("select", "node.ariaLabel")
    assert len(labels) == 5
    for label in labels:
        menu = f"select[aria-label='{label}']"
        tab.choose(menu, tab.each(f"{menu} option")[1])
        assert tab.one(menu, "node.selectedIndex") == 1
        assert tab.has_focus(menu)


def test_the_list_is_one_tab_stop_and_its_arrow_keys_cross_steps(tab, page):
    tab.open(page("45"))
    tab.focus("[aria-label='Next group']")
    tab.press(TAB, LEFT)
    assert (tab.one("output"), tab.one(CHOSEN, "node.title")) == ("Step 44", "flat row")
    assert tab.has_focus(CHOSEN)
    tab.press(LEFT, TAB)
    assert not tab.one(".picks", "node.contains(document.activeElement)")


def test_a_finger_picks_a_group(tab, page):
    tab.open(page("45"), width=390)
    tab.click(".pick:nth-child(2)", kind="touch")
    tab.wait_until("location.hash.includes('group=1')")
    assert tab.one(".rollouts h3") == "2 rollouts · row 1 · rows"


def test_switching_run_keeps_the_step_the_filter_and_the_search(tab, page):
    tab.open(page("45", "15"))
    tab.type(SEARCH, "answer")
    tab.choose(FILTER, "Rewards differ")
    tab.type(GO_TO, "12" + ENTER)
    tab.choose(RUN, "15")
    assert (tab.one("output"), tab.each("mark")) == ("Step 12", ["answer"])
    assert tab.one(FILTER, "node.value") == "Rewards differ"
    assert tab.one(COUNT).startswith("45 of 60 groups")


def test_a_step_that_one_run_lacks_is_kept_for_the_other(tab, page):
    tab.open(page("45", "15"), fragment="#step=30")
    tab.choose(RUN, "15")
    assert tab.one("output") == "Step 15"
    assert tab.one(".place") == "Step 30 has no groups on this page, so this is the nearest."
    tab.choose(RUN, "45")
    assert tab.one("output") == "Step 30"


def test_a_reload_keeps_every_choice(tab, page):
    def seen():
        return [tab.each("input, select", "node.value"), tab.each("details", "node.open"), tab.one("main")]

    tab.open(page("45", "15"))
    at_first = seen()
    for section in ("#curves", "#settings details:first-of-type", "#settings details:last-of-type"):
        tab.click(f"{section} summary")
    tab.wait_until("location.hash.includes('all-settings')")
    fields = {
        ".comparison input": "9",
        "[aria-label='Last step']": "20",
        "#curves input[type=search]": "norm",
        "#settings input": "log",
        SEARCH: "r & #=",
        GO_TO: "7",
    }
    for field, text in fields.items():
        tab.type(field, text + ENTER)
    tab.reload()
    assert tab.one(SEARCH, "node.value") == "r & #="
    tab.type(SEARCH, "of")
    menus = {RUN: "15", FILTER: "Rewards differ", SCOPE: "In responses only", "[aria-label=Lines]": "Raw"}
    for menu, option in menus.items():
        tab.choose(menu, option)
    tab.click("[aria-label='Next group']")
    tab.click("nav a[href='#groups']")
    chosen = seen()
    tab.reload()
    assert seen() == chosen != at_first
    assert (tab.one("output"), tab.one(CHOSEN, "node.title")) == ("Step 7", "row 1")
    assert tab.each("input[type=search], .comparison input", "node.value") == ["9", "norm", "of", "log"]
    assert tab.each("details", "node.open") == [True, False, True]


def test_the_kind_survives_a_reload_after_more_changes_than_a_browser_allows_its_address(tab, page):
    tab.open(page("45"))
    tab.choose(KIND, "Held-out")
    tab.one(SLIDER, "Array.from({length: 250}, () => node.dispatchEvent(new Event('input')))")
    tab.focus(SLIDER)
    tab.press(END, LEFT)
    tab.wait_until("location.hash.includes('step=40')")
    tab.reload()
    assert tab.each(".rollout pre") == ["unseen at 40"]


def test_an_address_with_choices_that_the_page_does_not_have_gives_the_defaults(tab, page):
    tab.open(page("45"), fragment="#run=gone&kind=x&filter=constructor&step=-1&group=99&from=900&to=x&search=%")
    assert tab.each("#groups select", "node.selectedIndex") == [0, 0, 0]
    assert tab.each(".range input", "node.value") == ["44", "45"]


def test_an_episode_is_shown_turn_by_turn_with_what_came_back(tab, page):
    tab.open(page("episodes"))
    first = ".rollout:first-of-type"
    shown = tab.each(f"{first} .episode > div", "[node.className, node.querySelector('h4').textContent]")
    assert shown == [
        ["sampled", "Turn 1 · 5 tokens sampled · reward 0.25"],
        ["read", "Read, from zoom"],
        ["read", "Read, from watch"],
        ["sampled", "Turn 2 · 5 tokens sampled"],
    ]
    assert tab.each(f"{first} .call b") == ["zoom(box=[1,2,3,4])", "watch(start=0, end=1)"]
    assert tab.one(f"{first} .read pre") == f"A crop {MARKUP}"
    assert tab.each(f"{first} .read img", "(await node.decode(), node.naturalWidth)") == [96, 108]
    assert len(tab.each(f"{first} .read audio")) == 1
    assert tab.one(".question .read pre") == "You have three looks."
    assert tab.each(".ending") == ["Ended with an answer", "Out of turns", "Ended by a fault"]
    assert tab.each(".rollout header .badge") == ["✓ Correct", "✗ Wrong", "Masked"]
    assert tab.each(".error") == ["Malformed call: It is no JSON.", "zoom raised KeyError"]
    assert tab.one(f"{CHOSEN} b") == "Reward 0.5"  # without the masked one
    titles = tab.each("#curves h3")
    assert {"Turns", "Tool calls", "Ended with an answer"} <= set(titles) and "Out of context" not in titles


def test_searches_and_filters_reach_into_episodes(tab, page):
    tab.open(page("episodes"), width=390)
    for scope, typed, matches in (
        ("In responses only", "closer", 1),
        ("In responses only", "a crop", 0),
        ("In results only", "a crop", 1),
        ("In results only", "closer", 0),
    ):
        tab.choose(SCOPE, scope)
        tab.type(SEARCH, typed)
        assert len(tab.each(".pick")) == len(tab.each("mark")) == matches
    tab.open(page("episodes"), width=390)
    for name, matches in (("Grader failed", 0), ("Mistaken call", 1), ("Ended at a limit", 1), ("Masked episode", 1)):
        tab.choose(FILTER, name)
        assert len(tab.each(".pick")) == matches
