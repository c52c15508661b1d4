"""Writing the reports, which are HTML pages that need no other file. Each extends `utils/page.html`."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from detlab.utils.drawing import shorten
from detlab.utils.files import write_bytes


def write_page(path: Path, template: str, /, **values: object) -> None:
    """Fill in a template, which is named by its path in the package. All text is escaped."""
    templates = Environment(
        loader=PackageLoader("detlab", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"points": lambda share: "-" if share is None else f"{100 * share:.1f}", "shorten": shorten}
    page = templates.get_template(template).render(values)
    write_bytes(path, page.encode(errors="replace"))  # the name of a file need not be UTF-8
