"""Checks that the links, commands, options and imports in README.md and docs/ exist."""

import ast
import re
import shlex
from collections import Counter
from functools import cache
from importlib import import_module
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from foreknow.cli.main import create_cli
from tests.support.paths import REPOSITORY

DOCS_DIRECTORY = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]
CLI = get_command(create_cli())
# `foreknow` in command position: at the start of a line or after an operator, and after any variable assignments.
COMMAND_LINE_PATTERN = re.compile(r"(?:^|[;&|]|\bdo\b)[ \t]*(?:\w+=\S*[ \t]+)*foreknow[ \t]+([^;&|\n]+)", re.MULTILINE)
OPTION_PATTERN = re.compile(r"(?<![\w-])--[a-z][a-z-]*")

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))


@cache
def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def extract_links(page):
    children = [child for token in parse_page(page) for child in token.children or ()]
    return [child.attrGet("href") or child.attrGet("src") for child in children if child.type in ("link_open", "image")]


def extract_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    tokens = parse_page(page)
    slug_counts = Counter()
    anchors = set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
            slug_counts[slug] += 1
    return anchors


def extract_code_blocks(page, language):
    return [token.content for token in parse_page(page) if token.type == "fence" and token.info == language]


def extract_command_lines(script):
    """Return the arguments of each `foreknow` command in a shell script."""
    return [shlex.split(line, comments=True) for line in COMMAND_LINE_PATTERN.findall(script.replace("\\\n", " "))]


def get_option_names(command):
    names = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    return {name for name in names if name.startswith("--")}


def is_runnable_module(module_name):
    path = REPOSITORY.joinpath(*module_name.split("."))
    return path.with_suffix(".py").is_file() or (path / "__main__.py").is_file()


def is_link_valid(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = (page.parent / unquote(url.path)).resolve() if url.path else page
    if not target.exists():
        return False
    return not url.fragment or target.suffix != ".md" or unquote(url.fragment) in extract_anchors(target)


@parametrize_pages
def test_relative_links_resolve(page):
    assert [link for link in extract_links(page) if not is_link_valid(page, link)] == []


def test_readme_links_to_every_page():
    readme, *other_pages = PAGES
    linked_paths = {REPOSITORY / urlsplit(link).path for link in extract_links(readme)}
    assert set(other_pages) - linked_paths == set()


def test_extract_command_lines_handles_shell_syntax():
    script = "KEY=1 foreknow serve \\\n  --shadow  # it's a comment\nfor x in y; do foreknow ask 'A b' && echo; done"
    assert extract_command_lines(script) == [["serve", "--shadow"], ["ask", "A b"]]


@parametrize_pages
def test_command_lines_use_existing_commands_and_options(page):
    for script in extract_code_blocks(page, "sh"):
        for arguments in extract_command_lines(script):
            command = CLI if arguments[0].startswith("--") else CLI.commands.get(arguments[0])
            assert command is not None, arguments
            used_options = {argument.partition("=")[0] for argument in arguments if argument.startswith("--")}
            assert used_options - get_option_names(command) - {"--help"} == set(), arguments


@parametrize_pages
def test_benchmark_modules_exist(page):
    module_names = re.findall(r"python -m (benchmarks(?:\.\w+)+)", page.read_text(encoding="utf-8"))
    assert [name for name in module_names if not is_runnable_module(name)] == []


@parametrize_pages
def test_imported_names_exist(page):
    for source in extract_code_blocks(page, "python"):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("foreknow"):
                module = import_module(node.module)
                for alias in node.names:
                    if not hasattr(module, alias.name):
                        import_module(f"{node.module}.{alias.name}")  # The name may be a submodule.


@pytest.mark.parametrize("command_name", CLI.commands)
def test_cli_reference_lists_every_command_and_option(command_name):
    cli_reference = (DOCS_DIRECTORY / "reference" / "cli.md").read_text(encoding="utf-8")
    introduction, *sections = re.split(r"^## foreknow ", cli_reference, flags=re.MULTILINE)
    text = dict(section.split("\n", 1) for section in sections)[command_name]
    if command_name == "serve":
        text += (DOCS_DIRECTORY / "reference" / "configuration.md").read_text(encoding="utf-8")
    section_options = set(OPTION_PATTERN.findall(text))
    shared_options = set(OPTION_PATTERN.findall(introduction))
    actual_options = get_option_names(CLI.commands[command_name])
    assert actual_options - section_options - shared_options == set()
    assert section_options - actual_options == set()
