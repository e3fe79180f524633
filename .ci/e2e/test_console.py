"""The console in Chromium and Firefox. Run by `make e2e`."""

import functools
import json
import re
import shutil
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import claude_rig
from crowd import ask_permission, crowded_world, running_console
from world import PATIENCE, Agent, World, wait_for

ARCHIE = Path(__file__).resolve().parents[2] / "archie.py"
BROWSERS = {
    "chromium": {"executable_path": shutil.which("chromium")},
    "firefox": {"executable_path": shutil.which("firefox-esr"), "channel": "moz-firefox"},
}
ELEMENTS = [
    {"name": "constructor", "paths": ["src/"], "uses": ["__proto__"]},
    {"name": "__proto__", "paths": ["docs/"]},
    {"name": "tools/gen", "paths": ["tools/"]},
]
FOCUSED = "document.activeElement.dataset.value"
FAIL_ROUTE = """route => {
  window.realFetch ??= fetch.bind(window);
  const failure = () => new Response("It is broken.", {status: 503});
  window.fetch = async (url, how) => url.startsWith(route) ? failure() : realFetch(url, how);
}"""
expect.set_options(timeout=500 * PATIENCE)


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    with sync_playwright() as playwright:
        yield getattr(playwright, request.param).launch(**BROWSERS[request.param])


@pytest.fixture
def page(browser):
    faults = []
    page = browser.new_page()
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("pageerror", lambda error: faults.append(error))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def world():
    with World(ARCHIE, server=False, steady=True) as world:
        world.save({".archie.json": json.dumps({"elements": ELEMENTS}, indent=2)})
        world.shell("git add -A; git commit -qm model")
        Agent(world).fire("SessionEnd")  # so that something has been heard
        yield world
        assert world.take_faults() == ""


@pytest.fixture
def console(world, page):
    """A running console's process, with the page open on it."""
    with running_console(world) as (process, address):
        page.goto(address)
        expect(page.locator("#link")).to_have_text("live")
        yield process


@pytest.fixture(scope="module")
def crowd():
    with crowded_world(ARCHIE, 30) as (world, agents), running_console(world) as (_, address):
        yield world, agents, address


def box(page, name):
    return page.locator(f'[id="select element:{name}"]')


def test_a_stopped_merge_stands_among_the_conflicts(world, page, console):
    world.shell("git checkout -qb topic; echo T > src/b.py; git commit -qam t; git checkout -q -")
    world.shell("echo M > src/b.py; git commit -qam m; git merge -q topic || true")
    expect(page.locator("#trouble .urgent")).to_contain_text("src/b.py")
    expect(page.locator("#trouble")).not_to_contain_text("None is known")


def test_it_is_live_and_keeps_text_as_text(world, page, console):
    task = "<script>alert(1)</script>"
    world.archie("memory", "add", "Trap", "<img src=x onerror=alert(2)>", "--path", "src")
    expect(page.locator("#fleet")).to_contain_text("No agent is running")
    world.archie("lease", "start", task, "--element", "constructor")
    expect(page.locator("#fleet")).to_contain_text(task)
    page.locator(".leased button").click()
    page.get_by_text("Trap").click()
    expect(page.get_by_text("<img src=x")).to_be_visible()
    expect(box(page, "tools/gen")).to_contain_text("tools/gen")
    loaded = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert {url.split("/")[2] for url in loaded} == {page.url.split("/")[2]}


def test_the_keyboard_does_it_all_and_keeps_its_place(world, page, console):
    page.locator("#search").focus()
    visited = []
    for _ in range(4):
        page.keyboard.press("Tab")
        visited.append(page.evaluate(FOCUSED))
    assert visited == ["", *(f"element:{each['name']}" for each in ELEMENTS)]
    place = box(page, "tools/gen").bounding_box()
    page.keyboard.press("Space")
    expect(page.locator("#details h2")).to_have_text("tools/gen")
    assert box(page, "tools/gen").bounding_box() == place
    world.archie("lease", "start", "x", "--path", "tools", "--agent", "ada")
    expect(box(page, "tools/gen")).to_contain_text("ada")
    assert page.evaluate(FOCUSED) == "element:tools/gen"
    page.keyboard.press("Enter")
    assert page.evaluate("document.activeElement.id") == "details"
    page.keyboard.press("Escape")
    expect(page.locator("#details h2")).to_have_text("Details")
    assert page.evaluate(FOCUSED) == "element:tools/gen"
    page.keyboard.press("Enter")
    page.reload()
    expect(page.locator("#details h2")).to_have_text("tools/gen")


def test_selected_text_outlasts_changes_around_it(world, page, console):
    world.agent()
    page.get_by_text("Work on the parser.").wait_for()
    page.get_by_text("Work on the parser.").evaluate(
        "node => getSelection().selectAllChildren(node)"
    )
    ask_permission(world.agent())
    expect(page).to_have_title("(1 waiting) Archie")
    assert page.evaluate("String(getSelection())") == "Work on the parser."


def test_it_says_when_it_is_not_live_and_outlives_a_restart(world, page, console):
    console.send_signal(signal.SIGSTOP)
    expect(page.locator("#link")).to_contain_text("does not answer")
    console.send_signal(signal.SIGCONT)
    expect(page.locator("#link")).to_have_text("live")
    console.kill()
    expect(page.locator("body")).to_have_class("stale")
    expect(page).to_have_title("(not live) Archie")
    with running_console(world):
        expect(page.locator("#link")).to_have_text("live")


@pytest.mark.parametrize(
    ("route", "card", "part"),
    [
        ("state", "fleet", "#waiting"),
        ("trouble", "fleet", "#trouble"),
        ("work", "fleet", "#work"),
        ("agent", "fleet", "#details"),
        ("review", "work", "#details"),
    ],
)
def test_whichever_request_fails_the_page_says_neither_live_nor_none(
    world, page, console, route, card, part
):
    world.agent().edit("src/b.py", "1", "2")
    expect(open_card(page, card, "Work on the parser")).to_contain_text("+B = 2")
    page.evaluate(FAIL_ROUTE, f"/{route}?")
    expect(page.locator("#link")).to_have_text("Not live: It is broken.")
    expect(page.locator(part)).to_contain_text(re.compile("Could not be checked|Not known"))
    expect(page.locator(part)).not_to_contain_text(re.compile("none|no agent|nothing", re.I))
    page.evaluate(FAIL_ROUTE, "no route")
    expect(page.locator("#link")).to_have_text("live")


def test_every_project_can_be_reached_and_a_broken_model_is_an_error(world, page, console):
    world.shell("git init -q ../other; echo '{' > ../other/.archie.json")
    agent = world.agent(world.root / "other")
    page.locator("#projects").get_by_text("other").click()
    expect(page.locator("#fleet")).to_contain_text(agent.id[:8])
    expect(page.get_by_role("alert")).to_contain_text("bad JSON")


def test_in_a_crowd_those_who_wait_come_first_and_trouble_says_what_to_do(crowd, page):
    _, agents, address = crowd
    page.goto(address)
    expect(page).to_have_title("(2 waiting) Archie")
    assert page.locator("#waiting .urgent").last.bounding_box()["y"] < 300
    details = page.locator("#details")
    for card, expected in [
        ("Change request", r'\+ +\{"name": "audit".*changes merge c-'),
        ("Lost: 1 line", r"restore l-.*notes/plan.md"),
        ("Will conflict", "main.*RATE = 2.*topic.*RATE = 3"),
        (f"{agents[0].id[:8]}working", rf"m.pymodified by {agents[1].id[:8]}.*\+1.*\+RATE = 2"),
    ]:
        page.locator("main .card", has_text=card).first.click()
        expect(details).to_contain_text(re.compile(expected, re.S))
    first = page.locator("#fleet .card").first
    expect(first).to_contain_text("Warned: high rule")
    expect(first).to_contain_text(re.compile(f"19 files moved.*by {agents[1].id[:8]}"))


MISPLACED = """() => {
  const origin = document.querySelector("svg").getBoundingClientRect();
  const areas = [...document.querySelectorAll(".box")].map(box => box.getBoundingClientRect());
  const isOnAnEdge = ({x, y}) => areas.some(area => Math.abs(Math.max(
    area.left - x - origin.x, x + origin.x - area.right,
    area.top - y - origin.y, y + origin.y - area.bottom)) < 2);
  const arrows = [...document.querySelectorAll("#arrows path")];
  const endsOf = path => [0, path.getTotalLength()].map(at => path.getPointAtLength(at));
  const ends = arrows.flatMap(endsOf);
  const cut = [...document.querySelectorAll("main *")].filter(
    node => !node.closest("svg, #diagram") || node.closest(".box")
  ).filter(node => node.clientWidth && node.scrollWidth > node.clientWidth + 1);
  const isInABox = ({x, y}) => areas.some(area => area.left + 2 < x + origin.x
    && x + origin.x < area.right - 2 && area.top + 2 < y + origin.y
    && y + origin.y < area.bottom - 2);
  const pointsOf = path => Array.from(
    {length: path.getTotalLength() / 8}, (_, index) => path.getPointAtLength(8 * index));
  const hidden = arrows.filter(path => pointsOf(path).some(isInABox));
  return [arrows.length, ends.filter(end => !isOnAnEdge(end)).length + hidden.length, cut.length];
}"""


@pytest.mark.parametrize("width", [420, 960])
def test_the_model_shows_one_level_that_fits(crowd, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(crowd[2])
    expect(page.locator(".box")).to_have_count(2)
    page.get_by_text("Open 9 parts").click()
    expect(page.locator(".box")).to_have_count(10)
    assert page.evaluate(MISPLACED) == [9, 0, 0]
    assert page.locator("#diagram").bounding_box()["height"] < 1000
    page.locator("#search").fill("BILLING/API")
    expect(page.locator(".box.contested")).to_contain_text(re.compile("agent-0.*agent-7.*agent-14"))
    box(page, "billing/api").click()
    expect(page.locator("#details")).to_contain_text("high · from billing")
    assert 0 <= page.locator("#details h2").bounding_box()["y"] < 400


@pytest.mark.parametrize("width", [420, 1400])
def test_every_use_of_a_large_level_has_an_arrow_that_passes_no_box(world, page, console, width):
    uses = {f"m{n}": [f"m{(n + step) % 20}" for step in (1, 7)] for n in range(20)}
    uses["m0"] = [f"m{n}" for n in range(1, 12)]
    elements = [{"name": name, "paths": [name], "uses": uses[name]} for name in uses]
    world.save({".archie.json": {"elements": elements}, "CODEOWNERS": "/m13 @tides\n"})
    page.set_viewport_size({"width": width, "height": 800})
    expect(page.locator("#arrows path")).to_have_count(49)
    assert page.evaluate(MISPLACED) == [49, 0, 0]
    box(page, "m0").click()
    expect(page.locator("#arrows .near")).to_have_count(13)
    page.locator("#search").fill("@tides")
    page.keyboard.press("Enter")
    expect(page.locator("#details h2")).to_have_text("m13")


def test_a_review_gives_the_order_labelled_commands_and_other_repositories(world, page, console):
    world.shell("git init -q ../other")
    first, second = world.agent(), world.agent()
    first.write("tides.py", "HIGH = 1\n")
    second.edit("src/b.py", "B = 1", "from tides import HIGH")
    second.write("../other/far.py", "FAR = 1\n")
    details = open_card(page, "work", f"Needs work by {first.id[:8]}")
    expect(details).to_contain_text(re.compile("cannot be committed alone.*To commit it all"))
    details.get_by_text("Commit or undo this turn").click()
    expect(details.get_by_text("To undo it", exact=True)).to_be_visible()
    details.get_by_text("also has uncommitted work").click()
    expect(details).to_contain_text("+FAR = 1")


def test_a_request_waits_for_a_mended_model_and_says_where_it_went(world, page, console):
    lease = world.ask("lease", "start", "x", "--path", "tides")["session"]
    world.save({"tides/m.py": "M = 1\n"})
    world.ask("lease", "finish", lease, "--summary", "Tides", "--change-request")
    world.shell("sed -i s/elements/elemnts/ .archie.json")
    details = open_card(page, "waiting", "waits until the model is mended")
    merge = details.locator("code", has_text="changes merge").text_content()
    world.shell(f"git checkout -q .archie.json; {merge}")
    expect(page.locator("#waiting")).to_contain_text(re.compile("was merged into .*repo on main"))


def test_in_a_narrow_window_the_details_hide_no_focus(crowd, page):
    page.set_viewport_size({"width": 420, "height": 800})
    page.goto(crowd[2])
    page.locator("#waiting .card").first.focus()
    page.keyboard.press("Enter")
    for _ in range(8):
        page.keyboard.press("Tab")
        top = page.evaluate("document.activeElement.getBoundingClientRect().top")
        assert 0 <= top < page.locator("#details").bounding_box()["y"]


def open_card(page, part, text):
    page.locator(f"#{part} .card", has_text=text).first.click()
    return page.locator("#details")


def test_a_fresh_home_says_what_to_do(page):
    with World(ARCHIE, server=False) as world, running_console(world) as (_, address):
        page.goto(address)
        expect(page.locator("#errors")).to_contain_text("archie install")
        expect(page.locator("#link")).to_have_text("no agent heard yet")


def test_an_ended_agents_work_is_reviewed_and_dropped_by_the_turn(world, page, console):
    agent = world.agent()
    agent.bash("head -c 200000 /dev/urandom > image.png; echo 'É = 1' > été.py")
    agent.stop()
    agent.fire("UserPromptSubmit", prompt="Raise B\nand say why")
    agent.edit("src/b.py", "1", "2")
    details = open_card(page, "fleet", "Raise B and say why")
    agent.fire("SessionEnd")
    expect(details).to_contain_text(re.compile(r"Ended.*Binary files.*\+B = 2.*b/été.py", re.S))
    assert details.evaluate("node => node.scrollHeight") < 3000
    world.shell(details.locator("code", has_text=re.compile("undo .* --turn 2")).text_content())
    expect(details).not_to_contain_text("+B = 2")
    expect(page.locator("#trouble .card:not(.bad)")).to_contain_text("Discarded: 1 line")
    world.shell(details.locator("code", has_text=" commit ").first.text_content())
    expect(page.locator("#work")).to_have_text("There is none.")


def test_work_and_conflicts_in_a_worktree_are_shown_in_full_until_settled(world, page, console):
    world.shell("git worktree add -q ../tree; sed -i s/return/yield/ src/a.py; rm src/b.py")
    agent = world.agent()
    agent.subagent(world.root / "tree").bash("sed -i s/return/raise/ src/a.py; echo >> src/b.py")
    details = open_card(page, "fleet", agent.id[:8])
    expect(details.locator(".card")).to_contain_text("/tree")
    expect(page.locator("#work")).to_contain_text("You, or an unknown program")
    expect(open_card(page, "trouble", "a.py")).to_contain_text(re.compile("Line 2.*Line 6", re.S))
    expect(open_card(page, "trouble", "b.py")).to_contain_text("The file is deleted.")
    world.shell("git checkout -q .")
    expect(page.locator("#trouble")).not_to_contain_text("Will conflict")
    world.agent(world.root / "tree")
    world.shell("git worktree remove -f ../tree")
    page.reload()
    expect(page.locator("#fleet .card")).to_have_count(2)
    expect(page.locator("#projects")).to_be_empty()


def test_a_project_outlasts_its_agents_and_flags_its_loss(world, page, console):
    world.shell("git init -q ../other")
    agent = world.agent(world.root / "other")
    agent.write("plan.md", "Plan\n")
    agent.stop()
    world.outside("rm ../other/plan.md")
    page.locator("#projects").get_by_text("work lost").click()
    agent.fire("SessionEnd")
    expect(page.locator("#fleet")).to_contain_text("No agent is running")
    details = open_card(page, "trouble", f"Written by {agent.id[:8]}")
    world.shell(details.locator("code", has_text="--dismiss").text_content())
    expect(page.locator("#projects")).not_to_contain_text("work lost")
    expect(page.locator("#project")).to_contain_text("other")


def test_a_derived_model_follows_the_code(world, page, console):
    world.shell("git rm -q .archie.json; git commit -qm derived")
    expect(page.locator("#legend")).to_contain_text("Derived")
    world.shell("echo 'from src import b' >> tools/gen.py")
    expect(page.locator("#arrows path")).to_have_count(1)


def test_leases_cover_parts_and_a_panel_says_all_that_is_known(world, page, console):
    elements = [
        {"name": "Shop", "kind": "container", "paths": ["src/"], "technology": "Flask"},
        {"name": "Cart", "parent": "Shop", "paths": ["src/a.py"], "uses": ["Docs"]},
        {"name": "Docs", "paths": ["docs/"], "owners": ["@writers"]},
    ]
    rule = {"title": "Calm", "severity": "low", "protected": True, "description": "Because."}
    world.save({".archie.json": {"elements": elements, "rules": [rule]}})
    world.save({"adr/1.md": "# Keep the Shop small\n\nIt is cheaper.\n"})
    first = world.ask("lease", "start", "x", "--element", "Shop", "--agent", "ada")["session"]
    world.archie("lease", "start", "x", "--element", "Cart", "--agent", "bob")
    box(page, "Shop").click()
    details = page.locator("#details")
    expect(details).to_contain_text(re.compile("Flask.*UsesDocs.*Because.*cheaper", re.S))
    open_card(page, "trouble", "Leases overlap on Cart")
    expect(box(page, "Cart")).to_contain_text("bobada")
    for word, found in ("@writers", "Docs"), ("flask", "Shop"), ("bob", "Cart"):
        page.locator("#search").fill(word)
        expect(page.locator(".box b")).to_have_text([found])
    page.go_back()
    expect(page.locator("#search")).to_have_value("")
    expect(page.locator("#fleet")).to_contain_text(first)
    world.archie("lease", "cancel", first)
    expect(page.locator("#fleet")).not_to_contain_text(first)
    box(page, "Docs").click()
    world.save({".archie.json": " " * (5 << 20)})
    expect(details).to_contain_text("larger than 4 MB")


# For each visible text: itself, its colour, what lies behind it, and its opacity.
PAINTED_TEXTS = """() => [...document.body.querySelectorAll("*")].flatMap(element => {
  const own = [...element.childNodes].filter(each => each.nodeType === Node.TEXT_NODE);
  const text = own.map(each => each.data).join("").trim();
  const styles = [];
  for (let at = element; at; at = at.parentElement) styles.push(getComputedStyle(at));
  const behind = styles.map(each => each.backgroundColor).find(each => !each.startsWith("rgba"));
  const opacity = Math.min(...styles.map(each => each.opacity));
  return text && element.offsetHeight ? [[text, styles[0].color, behind, opacity]] : [];
})"""


def contrast(*colours):
    """As WCAG 2 defines it."""

    def luminance(colour):
        channels = [int(each) / 255 for each in re.findall(r"\d+", colour)]
        linear = [x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_contrast_also_in_faded_boxes(crowd, page, scheme):
    page.goto(crowd[2])
    if scheme == "dark":  # Firefox cannot be told to prefer it
        page.evaluate("document.styleSheets[0].cssRules[1].media.mediaText = 'all'")
    page.locator("#work .card").first.wait_for()
    page.locator("#search").fill("ing/")
    box(page, "billing/api").click()
    page.locator(".crowd:has(.near) .box:not(.near)").first.wait_for()
    texts = page.evaluate(PAINTED_TEXTS)
    assert {opacity for *_, opacity in texts} == {1}
    least = min((contrast(colour, behind), text) for text, colour, behind, _ in texts)
    assert least[0] >= 4.5, least


def test_at_400_px_nothing_covers_what_the_reader_went_to(crowd, page):
    page.set_viewport_size({"width": 400, "height": 700})
    page.goto(crowd[2])
    page.locator("#work .card").first.wait_for()
    page.locator("header").get_by_text("Agents").click()
    header = page.locator("header").bounding_box()
    assert page.locator("#agents").bounding_box()["y"] >= header["height"]
    box(page, "Shop").click()
    chosen = box(page, "Shop").bounding_box()
    assert chosen["y"] + chosen["height"] <= page.locator("#details").bounding_box()["y"]


def test_real_agents_in_worktrees_hold_leases_end_and_leave_requests(world, page, console):
    server = {"archie": {"command": sys.executable, "args": [str(ARCHIE), "mcp"]}}
    hooks = json.loads(world.archie("hook", "print", "claude").stdout)["hooks"]

    def finish(request):
        lease = re.findall(r"w-[0-9a-f]+", json.dumps(request["messages"]))[-1]
        account = {"sessionId": lease, "summary": "Done", "createChangeRequest": True}
        return {"tool": "mcp__archie__finish_work_session", "input": account}

    for name in ("tides", "moon"):
        world.shell(f"git worktree add -q ../{name}")
        seen = world.root / f"seen-{name}"
        steps = [
            {"tool": "mcp__archie__start_work_session", "input": {"task": name, "paths": [name]}},
            {"tool": "Bash", "input": {"command": f"mkdir {name}; echo M=1 > {name}/m.py"}},
            {"call": functools.partial(wait_for, seen.exists, "the page")},
            {"choose": finish},
        ]
        place = {"binary": shutil.which("claude"), "cwd": world.root / name, "home": world.home}
        with ThreadPoolExecutor(1) as pool:
            pool.submit(claude_rig.run, steps, **place, hooks=hooks, mcp=server)
            try:
                expect(page.locator("#fleet")).to_contain_text(f"holds {name}")
            finally:
                seen.touch()
        expect(page.locator("#work .card", has_text=f"{name}/m.py")).to_contain_text("ended")
    expect(page.locator("#waiting .card", has_text="can be merged")).to_have_count(2)
    for row in world.ask("changes", "list")["changes"]:
        world.ask("changes", "merge", row["id"])
    expect(page.locator("#waiting")).to_contain_text(re.compile("merged into .*moon on moon"))
    for name in ("tides", "moon"):
        world.shell(f"git -C ../{name} add -A; git -C ../{name} commit -qm {name}")
        world.shell(f"git merge -q --no-edit {name}")
    assert {"tides", "moon"} < {each["name"] for each in world.ask("model")["elements"]}


def test_what_claude_code_writes_after_a_stop_is_in_the_row_of_its_turn(world, page, console):
    """A Stop hook of the user's sends it back to work, with no new prompt."""
    hooks = json.loads(world.archie("hook", "print", "claude").stdout)["hooks"]
    go_on = "[ -e two ] || { sleep 3; echo Go on >&2; exit 2; }"
    hooks["Stop"].append({"hooks": [{"type": "command", "command": go_on}]})
    one, two = (
        {"tool": "Bash", "input": {"command": f"echo 1 > {name}"}} for name in ("one", "two")
    )
    place = {"binary": shutil.which("claude"), "cwd": world.repo, "home": world.home}
    claude_rig.run([one, {"say": "Done."}, two], **place, hooks=hooks)
    details = open_card(page, "work", "one, two")
    expect(details.locator(".item")).to_have_text([re.compile("turn 1.*one.*two")])


USER = """
import json, os, sys, time
for line in sys.stdin:
    message = json.loads(line)
    result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
              "serverInfo": {"name": "user", "version": "1"},
              "tools": [{"name": "answer", "inputSchema": {"type": "object"}}]}
    if message.get("method") == "tools/call":
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
        given = message["params"]["arguments"]["input"]
        verdict = json.dumps({"behavior": "allow", "updatedInput": given})
        result = {"content": [{"type": "text", "text": verdict}]}
    reply = {"result": result}
    if message.get("method") == "server/discover":
        reply = {"error": {"code": -32601, "message": "Unknown"}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
"""


def test_claude_code_waits_at_a_permission_prompt_while_a_sibling_works(world, page, console):
    """The prompt goes to an MCP tool that stands for the user, and answers when it is told to."""
    world.save({".claude/settings.json": {"permissions": {"ask": ["Bash(touch *)"]}}})
    shown = world.root / "shown"
    answered = world.root / "answered"
    seen_running = world.root / "seen-running"
    sibling_is_done = world.repo / "done"

    def subagent(prompt, **options):
        return {"tool": "Agent", "input": {"description": prompt, "prompt": prompt, **options}}

    def bash(command):
        return {"tool": "Bash", "input": {"command": command}}

    scripts = {
        "SIBLING": [bash("echo 1 > one"), bash("echo 2 > done")],
        "ASKER": [bash(f"touch asked; while [ ! -e {seen_running} ]; do sleep 5; done")],
        "scripted task": [subagent("SIBLING", run_in_background=True), subagent("ASKER")],
    }
    turns = Counter()

    def choose(request):
        who = next(name for name in scripts if name in json.dumps(request["messages"][0]))
        if who == "SIBLING":
            wait_for(shown.exists, "the page")
        turns[who] += 1
        return [*scripts[who], *[{"say": "Done."}] * 9][turns[who] - 1]

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(
            claude_rig.run,
            [{"choose": choose}] * 20,
            binary=shutil.which("claude"),
            cwd=world.repo,
            home=world.home,
            hooks=json.loads(world.archie("hook", "print", "claude").stdout)["hooks"],
            mcp={"user": {"command": sys.executable, "args": ["-c", USER, str(answered)]}},
            flags=["--permission-prompt-tool", "mcp__user__answer"],
        )
        try:
            expect(page).to_have_title("(1 waiting) Archie")
            shown.touch()
            wait_for(lambda: turns["SIBLING"] == 3, "the sibling")
            assert sibling_is_done.exists()
            page.reload()
            expect(open_card(page, "waiting", "Bash: touch")).to_contain_text("about Bash: touch")
            assert not (world.repo / "asked").exists()
            answered.touch()
            expect(page.locator("#fleet")).to_contain_text("workingBash: touch")
        finally:
            for mark in (shown, answered, seen_running):
                mark.touch()
    assert run.result()["returncode"] == 0
    assert (world.repo / "asked").exists()
    expect(page).to_have_title("Archie")
