"""The commands, files and links in the Markdown pages."""

import re
import shlex
from functools import cached_property

from markdown_it import MarkdownIt

from tests.project import CHECKOUT

REFERENCE = "docs/reference.md"
TUTORIAL = "docs/tutorial.md"
_FILE = r"[\w/]+\.(?:yaml|py)"


def example(page, heading):
    return re.search(rf"## {heading}\n.*?```python\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)[1]


class Page:
    def __init__(self, path):
        self.path = path
        self.name = str(path.relative_to(CHECKOUT))

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text())

    def _inline(self, *kinds):
        return [child for token in self._tokens for child in token.children or [] if child.type in kinds]

    def python(self):
        return [token.content for token in self._tokens if token.type == "fence" and token.info == "python"]

    def trains(self):
        """Whether its Python runs a study. The studies in docstrings are only planned."""
        return self.name != REFERENCE and any("ablate.run(" in block for block in self.python())

    def sections(self):
        """Under each heading, the commands of its code blocks in order, as words."""
        sections = []
        for token in self._tokens:
            if token.type == "heading_open":
                sections.append([])
            elif token.type == "fence" and token.info in ("sh", "console", ""):
                lines = (line.removeprefix("$ ") for line in _lines(token.content))
                commands = (part for line in lines if _is_command(line) for part in line.split(" && "))
                sections[-1] += [shlex.split(command, comments=True) for command in commands]
        return sections

    def shell_lines(self):
        """Every line of its `sh` blocks in order, as a reader types it."""
        blocks = (token.content for token in self._tokens if token.type == "fence" and token.info == "sh")
        return [line for block in blocks for line in _lines(block)]

    def mentions(self):
        """The commands within sentences and tables, which may be incomplete."""
        return [
            shlex.split(code.content) for code in self._inline("code_inline") if _is_command(code.content)
        ]

    def files(self):
        """Code blocks by the file that their first comment, or for YAML the sentence before, names."""
        found, before = {}, ""
        for token in self._tokens:
            if token.type == "inline":
                before = token.content
            elif token.type == "fence":
                own = re.findall(rf"\A# ({_FILE})\n", token.content)
                introduced = re.findall(r"`([\w/]+/\w+\.yaml)`", before) if token.info == "yaml" else []
                found |= dict.fromkeys((own or introduced)[-1:], token.content)
        return found

    def links(self):
        return [token.attrs.get("href") or token.attrs["src"] for token in self._inline("link_open", "image")]

    def anchors(self):
        titles = (self._tokens[n + 1].content for n, t in enumerate(self._tokens) if t.type == "heading_open")
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def _lines(block):
    """With continued lines joined: by a backslash, or in a synopsis by indentation."""
    return re.sub(r"\\\n|\n +(?=\[)", " ", block).splitlines()


def _is_command(text):
    return bool(re.match(r"(ablate|make|pip install) ", text))


PAGES = [Page(path) for path in (CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md")))]
