"""How the page shows text: Markdown, and the selection and the scrolling while it streams."""

from playwright.sync_api import expect

from tests.clients.browsing import answered, ask, next_poll, note, picture, visit

pytest_plugins = ["tests.clients.page_fixtures"]

MARKUP = "<img src=x onerror=alert(1)>"
CODE = f"Use `print`, not {MARKUP}:\n\n```python\ndef f():\n    return {'1 + ' * 30}1\n```\nDone."
MARKDOWN = {
    '```python title="a.py"\na = 1\n```\nProse': "<pre>a = 1</pre><p>Prose</p>",
    "~~~\n```\n*b*\n~~~": "<pre>```\n*b*</pre>",
    "3. One\n\n    More\n\n4. Two\n   ```\n   c\n   ```": (
        '<ol start="3"><li><p>One</p><p>More</p></li><li><p>Two</p><pre>c</pre></li></ol>'
    ),
    "# A *b* **c** `d`": "<h1>A <em>b</em> <strong>c</strong> <code>d</code></h1>",
    "Steps:\r\n- a\r\n\r\n---": "<p>Steps:</p><ul><li><p>a</p></li></ul><hr>",
    "> a &amp;\n> b": "<blockquote><p>a &amp;\nb</p></blockquote>",
    "| a |\n|--:|\n| 1 |": (
        '<table><thead><tr><th style="text-align: right;">a</th></tr></thead>'
        '<tbody><tr><td style="text-align: right;">1</td></tr></tbody></table>'
    ),
    "[key]: value\n\n    indented": "<p>[key]: value</p><pre>indented</pre>",
    "See a.py": "<p>See a.py</p>",
}
PHONE = {"width": 320, "height": 568}
LINES = "A line.\n\n" * 40
GAP = "(log) => log.scrollHeight - log.scrollTop - log.clientHeight"


def selected(page):
    return page.evaluate("getSelection().toString()").strip()


def select(locator):
    locator.dblclick(position={"x": 12, "y": 12})


def gap(page):
    """Returns how far the log is from its end, once the browser has drawn it."""
    page.evaluate("new Promise((go) => requestAnimationFrame(() => requestAnimationFrame(go)))")
    return page.locator("#log").evaluate(GAP)


def test_reasoning_is_folded_code_is_readable_and_markup_stays_text(page, home):
    visit(page, home, "thinker")
    assert ask(page, "    first = 1\n    second = 2")[0].startswith("    first")
    expect(note(page)).to_contain_text("tokens")
    answer, reasoning = answered(page, CODE), page.locator(".reasoning").last
    assert answer.locator("pre").text_content().startswith("def f():\n    return 1")
    expect(answer.locator("pre")).to_have_css("font-family", "ui-monospace, monospace")
    expect(answer).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    expect(reasoning.locator("p")).to_be_hidden()
    reasoning.locator("summary").press("Enter")
    expect(reasoning.locator("p")).to_have_text("Let me see.", use_inner_text=True)
    picture(page, "wide")

    page.set_viewport_size(PHONE)
    page.reload()
    expect(page.locator("#summary")).to_have_text("2 workers, 0 running, 0 waiting")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator("#log").bounding_box()["height"] > 380
    picture(page, "narrow")

    ask(page, "more " * 70)
    expect(note(page)).to_contain_text("no longer sees the start of this chat")


def test_an_answer_is_markdown_and_a_question_has_only_its_code_marked(page, home):
    visit(page, home)
    answer = answered(page, "\n\n".join(MARKDOWN).replace("\r", ""))
    assert answer.inner_html() == "".join(MARKDOWN.values())
    expect(page.locator(".question pre").first).to_have_text("a = 1")
    expect(page.locator(".question")).to_contain_text("# A *b* **c** d")


def test_markdown_comes_out_the_same_wherever_the_stream_is_cut(page, home):
    page.goto(home)
    drawn = page.evaluate(
        """(text) => [1, 2, 3, 7, 50].map((step) => {
            const box = element("div", ""), show = markdownView(box);
            show("An\\n\\nearlier\\n\\ntry", true);
            for (let end = 0; end < text.length; end += step) show(text.slice(0, end), true);
            show(text, false);
            return box.innerHTML;
        })""",
        "\n\n".join(MARKDOWN),
    )
    assert set(drawn) == {"".join(MARKDOWN.values())}


def test_a_long_answer_is_not_parsed_again_as_it_grows(page, home):
    visit(page, home)
    page.evaluate("""() => {
        const parse = ANSWERS.parse.bind(ANSWERS);
        ANSWERS.parse = (text, env) => parse(window.lastParsed = text, env);
    }""")
    ask(page, f"{LINES}End^")
    expect(page.locator(".answer")).to_contain_text("End")
    page.keyboard.press("Escape")
    expect(note(page)).to_have_text("Stopped.")
    assert page.evaluate("lastParsed") == "A line.\n\nEnd"


def test_an_answer_fetches_nothing_and_links_only_to_the_web_and_to_mail(page, home):
    visit(page, home)
    asked = set()
    page.on("request", lambda request: asked.add(request.url.removeprefix(home)))
    plain = [
        "<script>alert(1)</script>",
        '<link rel="prefetch" href="/a"><b>b</b>',
        "[a](javascript:alert(1)) [b](JaVa&#115;cript:alert(1)) <javascript:alert(1)>",
        "[c](data:text/html,c) ![d](data:image/png;base64,AA) [e](file:///e) [f](ssh://f)",
        "[g](/status) [h](//localhost/h)",
    ]
    linked = f"![a cat]({home}/cat.png) [site]({home}/b) {home}/c <mailto:a@localhost>"
    answer = answered(page, "\n\n".join([*plain, linked]))
    links = answer.locator("a").evaluate_all("(all) => all.map((a) => [a.href, a.rel, a.target])")
    wanted = f"{home}/cat.png", f"{home}/b", f"{home}/c", "mailto:a@localhost"
    assert links == [[href, "noreferrer", "_blank"] for href in wanted]
    expect(answer.locator("a").first).to_have_text("Image: a cat")
    expect(answer.locator(":not(p, a)")).to_have_count(0)
    expect(answer).to_contain_text(plain[0])
    assert asked <= {"/status", "/v1/models", "/v1/chat/completions"}


def test_a_selection_outlasts_the_stream(page, home, go_on):
    visit(page, home)
    # Each selected block changes afterwards: it gains bold text, a list, a blank line or its fence.
    ask(page, "alpha ^ **b**\n\nbeta ^\n- x\n- y\n\n1. gamma ^\n\n2. z\n\n```\ndelta ^\n```\nEnd")
    answer = page.locator(".answer")
    for word, then in ("alpha", "beta"), ("beta", "gamma"), ("gamma", "delta"), ("delta", "End"):
        select(answer.get_by_text(word))
        go_on()
        expect(answer).to_contain_text(then)
        assert selected(page) == word
    expect(note(page)).to_contain_text("token")
    assert selected(page) == "delta"


def test_a_paragraph_is_no_heading_while_the_list_under_it_begins(page, home):
    page.goto(home)
    page.evaluate("(text) => markdownView($('log'))(text, true)", "Steps:\n-")
    assert page.locator("#log").inner_html() == "<p>Steps:</p>"


def test_a_selection_in_the_panel_outlasts_a_refresh(page, home):
    visit(page, home)
    select(page.locator("#queues h2").first)
    next_poll(page)
    assert selected(page) == "Queue"


def test_the_log_follows_the_answer_until_the_reader_turns_away(page, home, go_on):
    page.set_viewport_size(PHONE)
    visit(page, home)
    ask(page, "^".join(f"{LINES}Part{number}\n\n" for number in range(5)))

    def gap_after(part):
        go_on()
        expect(page.locator(".answer")).to_contain_text(part)
        return gap(page)

    expect(page.locator(".answer")).to_contain_text("Part0")
    page.click("#summary")
    assert gap(page) < 2
    assert gap_after("Part1") < 2
    page.locator("#log").evaluate("(log) => log.scrollBy(0, -100)")
    assert gap_after("Part2") > 1000
    page.locator("#log").evaluate("(log) => log.scrollTo(0, log.scrollHeight)")
    assert gap(page) < 2
    assert gap_after("Part3") < 2
    select(page.locator(".answer").get_by_text("Part3"))
    assert gap_after("Part4") > 1000
