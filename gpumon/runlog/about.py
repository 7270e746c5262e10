"""What a run folder says of itself: what it is called, and where it came from."""

from gpumon.runlog.files import read_json_or_none
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.home import home
from gpumon.runlog.labels import label_of
from gpumon.runlog.provenance import FILE as PROVENANCE_FILE
from gpumon.runlog.source import Origin


def origin_of(folder: RunFolder) -> Origin:
    meta, label = folder.meta, label_of(folder)
    provenance = read_json_or_none(folder.path / PROVENANCE_FILE, dict[str, str])
    try:
        is_listed = (home() / "runs" / meta.id).resolve() == folder.path
    except (OSError, ValueError):  # an id that no file could be named
        is_listed = False
    return Origin(
        meta.id or None,
        str(folder.path),
        folder.name,
        meta.created_unix_s,
        label.name,
        label.note,
        provenance or ({"gpumon": meta.version} if meta.version else {}),
        is_listed,
    )
