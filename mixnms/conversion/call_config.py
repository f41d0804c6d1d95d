"""The arguments that all merging functions share, validated once and then cached."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from operator import sub
from typing import TYPE_CHECKING, Any

from mixnms import arrays, backends
from mixnms.arrays import Array
from mixnms.backends import Backend
from mixnms.checks import Label, check_choice, check_limit
from mixnms.conversion.adapters import ArrayAdapter, OverflowAdapter, RotatedAdapter
from mixnms.conversion.box_formats import FORMATS, RAW_FORMATS, BoxFormat
from mixnms.conversion.labels import ScoreThreshold, make_label_type_error, parse_thresholds
from mixnms.formulas.inputs import CORNERS
from mixnms.kernel_config import MAX_BOXES, KernelConfig
from mixnms.settings import BUILT_IN_SCORERS, Settings, resolve_settings

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from mixnms.arrays import DType
    from mixnms.backends.triton import TritonBackend

MAX_AUTO_ROWS = -1
"""Up to this many boxes in an image, "auto" selects Triton for CUDA tensors. It selects the CPU
until scripts/gpu_check.py has shown the kernels to be correct and faster on a GPU."""
_MAX_CACHED_CONFIGS = 256
_SCALAR_TYPES = frozenset([bool, int, float, str, type(None)])


@dataclass(eq=False)
class CallConfig:
    """A call's options, and the backends that have been created for them."""

    settings: Settings
    box_format: BoxFormat
    score_threshold: float | dict[Label, float] | list[float]
    kernel_config: KernelConfig
    backend_name: str
    """Of the backend for arrays and CPU tensors."""
    default_backend: Backend | None = field(default=None, init=False, repr=False)
    """The Numba backend once it exists, if float32 arrays need no further check or conversion."""
    _backends: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Backends hold compiled code, so a copy is rebuilt from the public arguments."""
        arguments = self.box_format.name, self.score_threshold, self.kernel_config.max_detections
        return get_call_config, (self.settings, {}, *arguments)

    @cached_property
    def checks_labels(self) -> bool:
        """Whether the options reject some integer labels."""
        return bool(self.kernel_config.class_table.label_ids) or type(self.score_threshold) is list

    def check_labels(self, labels: Array, name: str) -> None:
        """Raise for int64 labels that `score_threshold` or another option cannot apply to."""
        if not self.checks_labels or 0 in labels.shape:
            return
        thresholds, names = self.score_threshold, self.kernel_config.class_table.label_ids
        if not isinstance(thresholds, list):
            raise make_label_type_error(name, int(labels.min()), next(iter(names)))
        if (is_unlisted := (labels < 0) | (labels >= len(thresholds))).any():
            raise ValueError(
                f"score_threshold has {len(thresholds)} entries, and there is a box of label "
                f"{int(labels[is_unlisted][0])}: pass one for each label from 0, or a mapping"
            )

    @cached_property
    def raw(self) -> CallConfig:
        """The same call on raw boxes."""
        kernel_config = replace(self.kernel_config, box_encoding=CORNERS)
        return replace(
            self, box_format=RAW_FORMATS[kernel_config.shape], kernel_config=kernel_config
        )

    @cached_property
    def unfiltered(self) -> CallConfig:
        """The same call on raw boxes, without calibration, score thresholds or `max_detections`."""
        config = self.raw.kernel_config
        table = replace(config.class_table, values=0 * config.class_table.values)
        scorer = replace(config.scorer, calibration=None)
        config = replace(config, scorer=scorer, class_table=table, max_detections=MAX_BOXES)
        return replace(self.raw, score_threshold=0.0, kernel_config=config)

    def keeps_tensors(self, scores: Tensor, offsets: list[int] | None = None) -> bool:
        """Whether a batch with these scores is merged on its device, or copied to the host."""
        if self.settings.backend != "auto" or self.backend_name == "torch":
            return self.backend_name != "numba"
        row_count = max(map(sub, offsets[1:], offsets)) if offsets else scores.numel()
        return row_count <= MAX_AUTO_ROWS and supports_triton(scores.device)

    def get_backend(
        self,
        takes_arrays: bool,
        device: torch.device | str | None = None,
        score_dtype: DType | None = None,
    ) -> Backend:
        """The backend for boxes in `box_format`, as arrays or else as tensors.

        `device` is that of the caller's tensors, and `score_dtype` that of the returned scores.
        """
        name = self.backend_name if takes_arrays or self.backend_name != "numba" else "triton"
        device = (device or "cpu") if takes_arrays and name != "numba" else None
        if (name, device, score_dtype) not in self._backends:
            config = self.get_kernel_config(score_dtype)
            if name == "triton":
                backend: Backend = OverflowAdapter(self.get_triton_backend(score_dtype), config)
            else:
                backend = getattr(backends, name).create_backend(config)
            if device is not None:
                backend = ArrayAdapter(backend, device)
            if self.box_format.encoding is None:
                backend = RotatedAdapter(backend, self.box_format)
            if name == "numba" and score_dtype is None and not self.checks_labels:
                self.default_backend = backend
            self._backends[name, device, score_dtype] = backend
        return self._backends[name, device, score_dtype]

    def get_triton_backend(self, score_dtype: DType | None = None) -> TritonBackend:
        """The backend without adapters, whose methods for heads take raw rotated boxes."""
        if score_dtype not in self._backends:
            backend = backends.triton.create_backend(self.get_kernel_config(score_dtype))
            self._backends.setdefault(score_dtype, backend)
        return self._backends[score_dtype]

    def get_kernel_config(self, score_dtype: DType | None) -> KernelConfig:
        """`kernel_config` for scores that are rounded to `score_dtype` after the thresholds."""
        if score_dtype is None:
            return self.kernel_config
        finfo = arrays.get_finfo(score_dtype)
        table = self.kernel_config.class_table.round_thresholds(float(finfo.eps), float(finfo.tiny))
        return replace(self.kernel_config, class_table=table)


@cache
def supports_triton(device: torch.device) -> bool:
    """Whether `device` is an NVIDIA GPU from sm_80 on, with a working Triton 3.6 or later."""
    if device.type != "cuda":
        return False
    try:
        import triton

        target = triton.runtime.driver.active.get_current_target()  # builds Triton's C launcher
        version = tuple(map(int, triton.__version__.split(".")[:2]))
    except Exception as error:  # Triton is missing, or its C compiler or Python.h
        logging.getLogger("mixnms").info("mixnms: merging on the CPU, as Triton failed: %r", error)
        return False
    is_supported = sys.platform == "linux" and version >= (3, 6) and target.backend == "cuda"
    return is_supported and sys.modules["torch"].cuda.get_device_capability(device) >= (8, 0)


_cache: dict[object, tuple[CallConfig, Settings | None]] = {}


def get_call_config(
    settings: Settings | None,
    options: Mapping[str, object],
    box_format: str = "xyxy",
    score_threshold: ScoreThreshold = 0.0,
    max_detections: int | None = None,
) -> CallConfig:
    """The cached config for `settings` with `options` applied, and the call's other arguments."""
    # Keys include types, as 1, 1.0 and True are equal but not equally valid. Settings count by
    # identity, as equal ones may have read different versions of a scorer file.
    threshold_key = (
        score_threshold if type(score_threshold) is float else _make_key(score_threshold)
    )
    options_key = _make_options_key(options) if options else None
    key = id(settings), options_key, box_format, threshold_key, max_detections, type(max_detections)
    try:
        return _cache[key][0]
    except KeyError:
        is_hashable = True
    except TypeError:  # an invalid argument, which the checks below name
        is_hashable = False
    resolved = resolve_settings(settings, options)
    config = _create_config(resolved, box_format, score_threshold, max_detections)
    if len(_cache) >= _MAX_CACHED_CONFIGS:
        _cache.clear()
    if is_hashable:
        _cache[key] = config, settings  # keeps the id of `settings` from being reused
    return config


def _make_key(value: Any) -> object:
    """The content of `value`, with the type of each item."""
    if type(value) in _SCALAR_TYPES:
        return type(value), value
    items = value.tolist() if hasattr(value, "tolist") else value
    if hasattr(value, "items"):
        items = [*value.keys(), *(items if isinstance(items, list) else value.values())]
    elif not isinstance(items, list | tuple | set | range):
        return type(value), items
    types = tuple(map(type, items))
    is_flat = _SCALAR_TYPES.issuperset(types)
    return type(value), types, tuple(items if is_flat else map(_make_key, items))


def _make_options_key(options: Mapping[str, object]) -> object:
    """The key changes when a scorer file does, so that a new fit takes effect."""
    scorer, file_version = options.get("scorer"), None
    if isinstance(scorer, str | os.PathLike) and scorer not in BUILT_IN_SCORERS:
        try:
            status = os.stat(scorer)  # noqa: PTH116 (a Path costs as much as merging 40 boxes)
            file_version = status.st_ino, status.st_mtime_ns, status.st_size
        except OSError:  # `Settings` reports it
            pass
    return _make_key(options), file_version


def _create_config(
    settings: Settings,
    format_name: str,
    score_threshold: ScoreThreshold,
    max_detections: int | None,
) -> CallConfig:
    check_choice("box_format", format_name, list(FORMATS))
    check_limit("max_detections", max_detections)
    box_format, thresholds = FORMATS[format_name], parse_thresholds(score_threshold)
    base = settings.rotated_config if box_format.shape == "rotated" else settings.kernel_config
    by_label: Any = dict(enumerate(thresholds)) if isinstance(thresholds, list) else thresholds
    kernel_config = replace(
        base,
        class_table=settings.build_class_table(base.scorer, by_label),
        box_encoding=box_format.encoding or CORNERS,
        max_detections=MAX_BOXES if max_detections is None else min(int(max_detections), MAX_BOXES),
    )
    backend_name = settings.backend
    if backend_name == "auto":
        backend_name = "numba" if settings.temperature is None else "torch"
    return CallConfig(settings, box_format, thresholds, kernel_config, backend_name)
