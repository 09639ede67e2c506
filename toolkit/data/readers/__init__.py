"""From what the user points at (files, folders, URLs, data sets) to records of named fields."""
