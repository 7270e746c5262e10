"""What a run folder says of itself."""

from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import home
from gpumon.runlog.source import Origin


def origin_of(folder: RunFolder) -> Origin:
    meta = folder.meta
    is_listed = (home() / "runs" / meta.id).resolve() == folder.path
    return Origin(meta.id, str(folder.path), folder.name, meta.created_unix_s, is_listed=is_listed)
