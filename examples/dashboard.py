"""Save a W&B workspace for megatron-ext's metrics: dashboard.py ENTITY PROJECT. Needs the `dashboard` extra."""

import sys

import wandb_workspaces.reports.v2 as reports
import wandb_workspaces.workspaces as workspaces

SECTIONS = {
    "Learning": [["lm loss", "lm loss validation"], ["grad-norm"], ["learning-rate"], ["batch-size"]],
    "Speed": [["tokens-per-second"], ["mfu"], ["iteration-time", "data-wait-time", "save-wait-time"], ["goodput"]],
    "Health": [["mem-max-allocated-bytes", "state-bytes"], ["skipped-iterations"], ["loss-scale"]],
}


def workspace(entity: str, project: str) -> workspaces.Workspace:
    sections = [
        workspaces.Section(name=name, panels=[reports.LinePlot(x="iteration", y=y) for y in panels], is_open=True)
        for name, panels in SECTIONS.items()
    ]
    return workspaces.Workspace(name="megatron-ext", entity=entity, project=project, sections=sections)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(workspace(*sys.argv[1:]).save().url)
