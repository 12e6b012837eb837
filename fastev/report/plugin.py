"""TensorBoard's entry point for the Health tab.

TensorBoard imports it at every start. So it is installed outside the package, as `_fastev_plugin`,
and imports fastev only once a browser asks for something.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorboard.plugins import base_plugin


def _tab() -> Any:
    from fastev.report import tab

    return tab


class HealthPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "fastev"

    def __init__(self, context: Any) -> None:
        self._context = context
        self._active = False

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(
            es_module_path="/tab.js", tab_name="Health", disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        return {"/tab.js": self._serving("script"), "/page": self._serving("report")}

    def is_active(self) -> bool:
        self._active = self._active or bool(_tab().watched_runs(self._context))
        return self._active

    def _serving(self, name: str) -> Callable[..., Any]:
        def application(environ: Any, start_response: Any) -> Any:
            return getattr(_tab(), name)(self._context, environ)(environ, start_response)

        return application
