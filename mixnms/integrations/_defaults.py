"""The default settings of every integration."""

from __future__ import annotations

from collections.abc import Mapping

from mixnms.conversion.call_config import get_call_config
from mixnms.migrations import register_legacy_names
from mixnms.settings import Settings


def resolve_framework_settings(
    settings: Settings | None, options: Mapping[str, object]
) -> Settings:
    """Return the validated settings. Equal arguments give the same object, a cache key.

    `on_invalid` defaults to "drop", so that one non-finite row does not stop a video. An error in
    the whole input, such as a wrong box format, still raises.
    """
    options = options if settings else {"on_invalid": "drop", **options}
    return get_call_config(settings, options).settings


register_legacy_names(__name__)
