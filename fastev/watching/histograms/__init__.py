"""The exact histograms of logged steps."""
