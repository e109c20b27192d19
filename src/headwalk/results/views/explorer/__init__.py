"""An interactive page for one captured input. These files pack its data, and `assets/explorer/` draws it."""

from headwalk.results.views.explorer.page import Explorer, require_short

__all__ = ["Explorer", "require_short"]
