"""A study's jobs as tasks of a cluster."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sharpscape.core.errors import InputError
from sharpscape.study.context import StudyContext
from sharpscape.study.job import Job, JobResult
from sharpscape.tasks.base import RunSpec

if TYPE_CHECKING:
    from sharpscape.distributed.cluster import Cluster


class _NodeRequirements(NamedTuple):
    marker_path: Path  # a new file in the study's output directory
    runs: list[RunSpec]  # one for each network and file of weights
    context: StudyContext


def execute_on_cluster(
    jobs: Sequence[Job], context: StudyContext, cluster: "Cluster"
) -> Iterator[tuple[int, JobResult]]:
    """Check every node, and then yield each job's index and result as it ends."""
    specs = [job.run.spec for job in jobs]
    distinct_specs = list({(spec.network, spec.weights): spec for spec in specs}.values())
    with tempfile.NamedTemporaryFile(prefix=".seen-", dir=context.output.path) as marker:
        cluster.check_nodes(_check_node, _NodeRequirements(Path(marker.name), distinct_specs, context))
    for index, result, error in cluster.map_tasks(_execute_job, specs, context):
        if error is not None:
            result = jobs[index].create_failure(error)
        assert result is not None
        yield index, result


def _execute_job(spec: RunSpec, context: StudyContext) -> JobResult:
    job = Job(spec, context)
    if job.run.network.compute_source_digest() != context.network_digests[spec.network]:
        return job.create_failure(InputError(f"{spec.network} was edited while the study ran"))
    return job.execute()


def _check_node(requirements: _NodeRequirements) -> None:
    """Raise `InputError` unless this node has the same files and code as the one that started the study."""
    marker_path, runs, context = requirements
    study = context.study
    weights_paths = (run.find_weights_path(study.base_directory) for run in runs)
    data = context.data_by_fold[runs[0].fold]  # all folds have the same files and code
    for path in (marker_path, *data.shared_paths, *filter(None, weights_paths)):
        if not path.exists():
            raise InputError(
                f"it cannot see {path.parent}; use a directory that has the same path on every node"
            )
    if not os.access(context.output.path, os.W_OK):
        raise InputError(f"it may not write to {context.output.path}")
    if study.tensorboard and not find_spec("tensorboard"):
        raise InputError("it lacks the package tensorboard")
    for run in {run.network: run for run in runs}.values():
        network = study.task.get_network(run.network, study.base_directory)
        study.task.build_model(network, run.options, len(data.classes), seed=0)
        if network.compute_source_digest() != context.network_digests[run.network]:
            raise InputError(f"it has other code for {run.network}")
