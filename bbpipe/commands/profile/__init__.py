"""bbpipe profile: runs a job with py-spy on every stage, and writes flame graphs and a summary page."""

import argparse
import os
from pathlib import Path

from bbpipe.commands.profile.flames import flame_graph, speedscope
from bbpipe.commands.profile.page import page
from bbpipe.commands.profile.spies import Spies
from bbpipe.commands.running import job_to_measure, run_job
from bbpipe.display.base import Display
from bbpipe.pipeline.errors import UsageError
from bbpipe.runner.events import Event, Spawned
from bbpipe.runner.report import Progress
from bbpipe.stages.targets.finish.fitness import unfit_directory


def main(options: argparse.Namespace) -> int:
    job, out = job_to_measure(options), Path(options.out)
    UsageError.raise_for(unfit_directory(os.fsencode(out.absolute())))
    spies, history = Spies(), list[Progress]()

    def observe(event: Event) -> None:
        if isinstance(event, Spawned):
            spies.attach(event.pids)
        elif isinstance(event, Progress):
            history.append(event)

    try:
        report = run_job(job, options, observe)
    finally:
        stacks = spies.collect()
    if not stacks:
        return report.exit_code
    out.mkdir(parents=True, exist_ok=True)
    graphs = {name: flame_graph(name, each) for name, each in stacks.items()}
    for name, each in stacks.items():
        (out / f"{name}.svg").write_text(graphs[name], "utf-8")
        (out / f"{name}.speedscope.json").write_text(speedscope(name, each), "utf-8")
    (out / "index.html").write_text(page(report, history, graphs), "utf-8")
    if not (options.progress == "json" or options.quiet):
        Display(verbose=False).say(f"the profile is in {out / 'index.html'}")
    return report.exit_code
