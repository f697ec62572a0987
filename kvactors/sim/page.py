"""A report as one HTML file that loads nothing and runs nothing."""

from importlib.resources import files

import jinja2

from kvactors.sim import plots, summary
from kvactors.sim.report import Report, Sweep


def html_report(result: Sweep | Report) -> str:
    sweep = result if isinstance(result, Sweep) else Sweep.of([result])
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = environment.from_string(files("kvactors.sim").joinpath("page.html").read_text("utf-8"))
    return template.render(sweep=sweep, load=sweep.runs[0].load, plots=plots, summary=summary)
