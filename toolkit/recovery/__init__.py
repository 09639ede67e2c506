"""When a run saves, and how it resumes and rolls back. The format is in `toolkit.checkpoint`."""
