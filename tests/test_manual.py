"""The manual's links lead somewhere, and its configurations load."""

import re

import pytest
import yaml
from markdown_it import MarkdownIt

from servedby.config.loading import load_config
from tests.conftest import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# What an example may leave out.
REQUIRED = {"upstreams": {"main": {"url": "https://api.example.com/v1"}}}
TARGETS = [{"name": name, "model": "gpt-6-sol"} for name in ("flagship", "spare")]

LITELLM = "# LiteLLM"


def tokens(page):
    return MarkdownIt("js-default").parse(page.read_text())


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = (found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    found = [each.attrs["href"] for each in inline if each.type == "link_open"]
    found += re.findall(r'<img src="([^"]+)"', page.read_text())
    return [link for link in found if "://" not in link]


def examples(page):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == "yaml"]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    file = page.parent / path if path else page
    return file.is_file() and (not anchor or anchor in anchors(file))


@EACH_PAGE
def test_links_and_anchors_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_the_pages_that_other_files_name_exist():
    folders = ("benchmarks", "config", "deploy", "proxy")
    files = (file for folder in folders for file in (ROOT / folder).rglob("*"))
    texts = (file.read_text() for file in files if file.suffix in (".py", ".html", ".yaml", ".yml"))
    named = {link for text in texts for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text)}

    assert named
    assert [link for link in named if not resolves(link, ROOT / "README.md")] == []


@pytest.mark.parametrize(
    "example", [each for page in PAGES for each in examples(page) if not each.startswith(LITELLM)]
)
def test_configuration_examples_load(example, tmp_path):
    given = yaml.safe_load(example)
    file = tmp_path / "servedby.yaml"
    file.write_text(yaml.safe_dump(REQUIRED | {"targets": TARGETS} | given))

    assert len(load_config(file).targets) == len(given.get("targets", TARGETS))


def test_the_litellm_example_is_the_one_that_is_run():
    (shown,) = (each for each in examples(ROOT / "docs" / "guard.md") if each.startswith(LITELLM))
    assert yaml.safe_load(shown) == yaml.safe_load((ROOT / "tests" / "recipes" / "litellm.yaml").read_text())


def test_the_alerts_page_names_every_alert():
    rules = re.findall(r"- alert: (\w+)", (ROOT / "deploy" / "prometheus" / "rules.yml").read_text())
    page = (ROOT / "docs" / "alerts.md").read_text()

    assert set(re.findall(r"`(Servedby\w+)`", page)) == set(rules)
