"""The [data] section of a study file alone. Validating the other sections would import torch."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError, create_model

from sharpscape.core.errors import InputError
from sharpscape.core.validation import Config
from sharpscape.study.document import get_task_name, read_document
from sharpscape.tasks import registry


def read_data_section(path: Path, data_directory: Path | None) -> tuple[str, object]:
    """Return the name of the study's task and its [data], with absolute paths, or None if it has none."""
    document = read_document(path)
    with suppress(InputError, ValidationError):
        task_name = get_task_name(document)
        if registry.is_directory_task(task_name):
            source_class = registry.load_source_class(task_name)
            section_class = create_model("DataSection", __base__=Config, data=source_class)
            source = dict(section_class.model_validate({"data": document.get("data", {})}))["data"]
            return task_name, source.resolve_paths(path.parent, data_directory)

    # Another task's section is known only to its class, and an error is explained from the whole file.
    from sharpscape.study.config import read_study

    task = read_study(path, data_directory).task
    return task.name, getattr(task, "data", None)
