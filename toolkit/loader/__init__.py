"""Which rows form step n, and their split over ranks and micro-batches."""
