import json
import re

import jsonschema
import pytest

from llmbus.protocol import Reply, Request
from llmbus.text.compat.catalog import load_catalog
from scripts.write_references import REFERENCES
from tests.support.commands import examples
from tests.support.workers import ROOT

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
REQUESTS = [
    text
    for page in ("protocol.md", "tools.md", "reasoning.md", "structured-output.md")
    for text in examples(page, "json request")
]


@pytest.mark.parametrize("name", REFERENCES)
def test_generated_references_are_current(name):
    cure = "run python scripts/write_references.py"
    assert (ROOT / "docs" / name).read_text() == REFERENCES[name](), cure


def test_the_protocol_page_names_every_field():
    page = (ROOT / "docs/protocol.md").read_text()
    fields = {*Request.__struct_fields__, *Reply.__struct_fields__}
    assert {field for field in fields if f"`{field}`" not in page} == set()


@pytest.mark.parametrize(
    "text",
    # The model spends the whole of a budget for thinking, which takes seconds.
    [pytest.param(t, marks=[pytest.mark.extended] * ("reasoning_budget" in t)) for t in REQUESTS],
    ids=lambda text: str(len(text)),
)
def test_example_requests_are_answered_and_fit_the_schema(smol, text):
    schema = json.loads((ROOT / "docs/protocol.schema.json").read_text())

    def validate(message, name):
        jsonschema.validate(message, {"$ref": f"#/$defs/{name}", "$defs": schema["$defs"]})

    validate(json.loads(text), "Request")
    smol.publish(text.encode())
    *chunks, reply = smol.receive_all()
    assert reply.keys().isdisjoint({"error", "warnings"})
    validate(reply, "Reply")
    for chunk in chunks:
        validate(chunk, "Chunk")


def test_the_example_template_loads(tmp_path):
    [text] = examples("templates.md", "toml")
    (tmp_path / "mine.toml").write_text(text)
    assert load_catalog(str(tmp_path / "mine.toml")).prompt_template("interview").separator == "\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
