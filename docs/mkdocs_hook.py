"""Brings into the site the files that the manual links to outside `docs/`.

The pages link to the README and to the examples by their paths in the repository, so that they
read well as plain files. On the site the README is the home page, and any other such file, or
folder, gets a page that shows its source.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
OUTSIDE_LINK = re.compile(r"(?<=\]\()\.\./([^)#]*[^)#/])/?")
SOURCE_SUFFIXES = {".py", ".c", ".cpp"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text()
    as_if_in_docs = re.sub(r"\]\((?!https?:|#)", "](../", readme).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=as_if_in_docs))

    pages = files.documentation_pages()
    linked = {path for page in pages for path in OUTSIDE_LINK.findall(page.content_string)}
    for path in linked - {"README.md"}:
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, _page(path), content=_show(path), inclusion=unlisted))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return OUTSIDE_LINK.sub(lambda link: _page(link[1]), markdown)


def _page(path: str) -> str:
    return "index.md" if path == "README.md" else f"source/{path}.md"


def _show(path: str) -> str:
    sources = [ROOT / path]
    if sources[0].is_dir():
        sources = sorted(each for each in sources[0].iterdir() if each.suffix in SOURCE_SUFFIXES)
    blocks = [
        f'```{source.suffix[1:]} title="{source.name}"\n{source.read_text()}```'
        for source in sources
    ]
    return "\n\n".join([f"# {path}", *blocks])
