"""The only code that hooks or patches torch for `watch`. It turns training into events."""
