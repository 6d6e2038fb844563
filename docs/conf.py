"""The manual's Sphinx settings."""

import re
from importlib.metadata import version as installed_version
from typing import Any

project, release = "pyro_disco", installed_version("pyro-disco")
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme, html_show_copyright = "furo", False
myst_heading_anchors = 3
autodoc_member_order, autodoc_typehints, autodoc_preserve_defaults = "bysource", "none", True
autodoc_inherit_docstrings = False


def _escape_stars(
    app: Any, what: str, name: str, documented: Any, options: Any, lines: list[str]
) -> None:
    """Docstrings write shapes as (*batch, *event), which would open an emphasis."""
    for number, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[number] = re.sub(r"(?<=\()\*(?=[a-z])|(?<=, )\*(?=[a-z])", r"\\*", line)


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", _escape_stars)
