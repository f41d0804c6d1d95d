"""mixnms inside an exported model. docs/deploy.md is the guide."""

from mixnms.export.append import append_postprocess
from mixnms.export.postprocess import CappedDetections, Detections, Postprocess

__all__ = ["CappedDetections", "Detections", "Postprocess", "append_postprocess"]
