"""Maps any exception to a short error message and an exit status."""

import re

from recsys_spark.errors import ModelRejectedError, UserError, extract_causes

# Java error messages for a full disk, a denied permission, or a missing file system or master.
ENVIRONMENT_ERROR_PATTERN = (
    r"No space left|quota|Read-only file|Permission denied|AccessDenied|AccessControl|Mkdirs failed"
    r"|No FileSystem for|UnknownHost|UnknownStore|NoSuchBucket|AWS|Amazon|Master URL|Master must"
)


def describe_failure(error: Exception) -> tuple[str, int]:
    if isinstance(error, ModelRejectedError):
        return str(error), 3
    if isinstance(error, UserError | OSError):
        return str(error), 2
    causes = extract_causes(error)
    for cause in reversed(causes):
        if re.search(ENVIRONMENT_ERROR_PATTERN, cause):
            return cause[:400], 2
    cause = causes[-1] if causes else f"{type(error).__name__}: {error}".splitlines()[0]
    return f"{cause[:400]}\nRun again with --verbose for the full trace.", 1
