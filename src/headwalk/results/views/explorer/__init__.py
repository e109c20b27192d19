"""An interactive page for one captured input. These files pack its data, and `assets/explorer/` draws it."""

from headwalk.results.views.explorer.page import EdgeEffectsResult, Explorer, require_short

__all__ = ["EdgeEffectsResult", "Explorer", "require_short"]
