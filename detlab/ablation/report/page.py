"""`report.html`, which needs no other file, and beside it the same tables and figures for a paper."""

import base64
import shlex
from collections.abc import Mapping

from detlab.ablation import diagnostics
from detlab.ablation.report.figures import colours, draw_figures
from detlab.ablation.report.formats import as_csv, as_latex, as_markdown
from detlab.ablation.report.tables import make_tables, plain_rows
from detlab.ablation.study import Study
from detlab.ablation.study_folder import FIGURES, REPEAT, TABLES
from detlab.ablation.summary import StudyResult
from detlab.cfg.yaml_files import write_yaml
from detlab.training.plan import Plan
from detlab.utils.files import write_bytes
from detlab.utils.pages import write_page


def write_report(result: StudyResult, study: Study, plans: Mapping[str, Plan]) -> None:
    folder, tables = result.report.parent, make_tables(result)
    for name, table in tables.items():
        write_bytes(folder / TABLES / f"{name}.md", as_markdown(table).encode())
        write_bytes(folder / TABLES / f"{name}.tex", as_latex(table).encode())
    for name, rows in plain_rows(result).items():
        write_bytes(folder / TABLES / f"{name}.csv", as_csv(rows).encode())

    activations = {
        str(site.activation): site.activation for plan in plans.values() for site in plan.model.sites().values()
    }
    drawn = draw_figures(result, list(activations.values()), folder / FIGURES)
    write_yaml(folder / REPEAT, _repeating(study, result, plans))

    write_page(
        result.report,
        "ablation/report/page.html",
        title=result.title,
        result=result,
        tables=tables,
        figures={path.stem: base64.b64encode(path.read_bytes()).decode() for path in drawn},
        colours=colours(result),
        diagnostics=diagnostics,
        definition=(folder / REPEAT).read_text(encoding="utf-8"),
        command=shlex.join(["detlab", "ablate", str(folder / REPEAT)]),
    )


def _repeating(study: Study, result: StudyResult, plans: Mapping[str, Plan]) -> dict[str, object]:
    """Return the study's definition, with what it decided by the machine or by the clock written in."""
    decided = plans[result.baseline].settings
    settings = study.settings | {"threads": decided.threads, "amp": decided.amp}
    if settings.pop("time", None):
        settings["steps"] = decided.steps
    if "batch" in settings:
        settings["batch"] = decided.batch
    seeds = [run.seed for run in max((arm.runs for arm in result.arms), key=len)]
    return study.model_dump(mode="json", exclude_defaults=True) | {"settings": settings, "seeds": seeds}
