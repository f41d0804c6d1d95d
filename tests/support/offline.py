"""Import this before Ultralytics: it turns off its telemetry, downloads and automatic installs."""

import os
import shutil
import tempfile
from pathlib import Path

import matplotlib

_settings = tempfile.TemporaryDirectory(prefix="ultralytics-")
# Older versions take only "true" for yes.
os.environ.update(
    YOLO_OFFLINE="true", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=_settings.name
)
# Validation fetches this font, offline or not, unless a file of that name is there.
_font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
for _directory in (Path(_settings.name), Path(_settings.name, "Ultralytics")):  # by version
    _directory.mkdir(exist_ok=True)
    shutil.copy(_font, _directory / "Arial.ttf")
matplotlib.use("Agg")
