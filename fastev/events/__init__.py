"""Where pickles of format 1 look for their classes. Nothing else belongs here."""
