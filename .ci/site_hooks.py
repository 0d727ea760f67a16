"""For mkdocs: a reference of every public name, and copies of the repository's files that pages link to."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+)[^)]*\)")


def on_files(files, config):
    public = re.findall(r"from (\S+) import (\w+)", (ROOT / "congater_audio/__init__.pyi").read_text("utf-8"))
    entries = [f"::: congater_audio{module}.{name}" for module, name in sorted(public, key=lambda one: one[1].lower())]
    linked = {path for page in files.documentation_pages() for path in OUTSIDE_LINK.findall(page.content_string)}
    for path in linked:
        if (ROOT / path).is_file():  # any other link stays broken, which fails a strict build
            files.append(File.generated(config, f"source/{path}.txt", abs_src_path=str(ROOT / path)))
    page = "\n\n".join(["# Reference", "Every name is imported from `congater_audio`.", *entries])
    files.append(File.generated(config, "reference.md", content=page))
    return files


def on_page_markdown(markdown, **_):
    return OUTSIDE_LINK.sub(r"](source/\1.txt)", markdown)
