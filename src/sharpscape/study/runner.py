"""Running a whole study, in this process or on a cluster."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sharpscape import __version__
from sharpscape.core.devices import resolve_device
from sharpscape.report.tables import Results
from sharpscape.report.writer import write_report
from sharpscape.results.data_summary import pool_fold_summaries
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.results.run_labels import build_run_names, describe_run
from sharpscape.results.schema import RunRecord, StudyRecord
from sharpscape.results.status import ProgressLog
from sharpscape.storage.files import lock_directory
from sharpscape.study.cluster_jobs import execute_on_cluster
from sharpscape.study.config import read_study
from sharpscape.study.context import StudyContext
from sharpscape.study.job import Job, JobResult
from sharpscape.study.plan import create_plan

if TYPE_CHECKING:
    from sharpscape.distributed.cluster import Cluster

logger = logging.getLogger(__name__)


def run_study(
    study_file: Path,
    output_directory: Path,
    data_directory: Path | None = None,
    device: str | None = None,
    cluster: "Cluster | None" = None,
) -> Results:
    """Compute whatever the study in `output_directory` lacks, and write its results and report.

    `data_directory` and `device` override those of the study file.
    """
    study = read_study(study_file, data_directory)
    device = device or study.device
    device = cluster.resolve_device(device) if cluster else str(resolve_device(device))
    plan = create_plan(study, StudyDirectory(output_directory))
    with lock_directory(output_directory):
        context = plan.create_context(StudyDirectory(output_directory), device)
        # The node that starts a cluster's GPU tasks may have no GPU itself.
        plan.check_evaluation(context, resolve_device("auto" if cluster and cluster.gpus else device))
        # Settings that are spelled differently may give the same run.
        jobs = list({job.run.directory: job for job in (Job(spec, context) for spec in plan.runs)}.values())
        logger.info(f"{len(jobs):,} runs on {cluster or device}")
        job_results = execute_on_cluster(jobs, context, cluster) if cluster else _execute_locally(jobs)
        record = _describe_study(context)
        record.start_partial_results(context.output, len(jobs))
        replace(record, runs=_collect_records(jobs, job_results, context.output)).write(output_directory)
        results = Results.read(output_directory)
        write_report(results, output_directory)
    return results


def _describe_study(context: StudyContext) -> StudyRecord:
    """Return the study's record without any run."""
    study = context.study
    data = next(iter(context.data_by_fold.values()))
    folds = {str(fold): data.summary for fold, data in context.data_by_fold.items() if fold is not None}
    return StudyRecord(
        title=study.title,
        version=__version__,
        task=study.task.name,
        data=pool_fold_summaries(list(folds.values())) if folds else data.summary,
        features=data.input_settings,
        primary_settings=study.primary_measure.to_record(),
        is_checkpoint_study=study.checkpoints is not None,
        augmentations=tuple(study.task.augmentation_axes),
        folds=folds,
        runs=(),
    )


def _execute_locally(jobs: Sequence[Job]) -> Iterator[tuple[int, JobResult]]:
    for index, job in enumerate(jobs):
        yield index, job.execute()


def _collect_records(
    jobs: Sequence[Job], job_results: Iterator[tuple[int, JobResult]], output: StudyDirectory
) -> tuple[RunRecord, ...]:
    """Consume the lazy `job_results` while logging the progress, and return the records in order."""
    names = build_run_names([job.run.spec.factors for job in jobs])
    progress_log = ProgressLog(
        output, {job.run.directory.run_id: name for job, name in zip(jobs, names, strict=True)}
    )
    records: dict[int, RunRecord] = {}
    start_time = time.monotonic()
    computed_count = 0
    for index, (record, did_work) in job_results:
        records[index] = record
        record.append_to_partial_results(output)
        computed_count += did_work
        seconds_left = None
        if computed_count:
            seconds_left = (time.monotonic() - start_time) / computed_count * (len(jobs) - len(records))
        detail = (
            (record.cause or "")
            if record.is_failed
            else describe_run(record, jobs[index].run.data.summary.metric)
        )
        progress_log.append_outcome(record.run_id, detail, record.is_failed, seconds_left)

        outcome = f"failed: {detail}" if record.is_failed else detail
        if not did_work:
            outcome += " (already done)"
        elif seconds_left:
            outcome += f" (about {seconds_left / 60:.1f} min left)"
        logger.info("[%d/%d] %s: %s", len(records), len(jobs), names[index], outcome)
    return tuple(records[index] for index in range(len(jobs)))
