"""Documents to pretrain on, prepared in the cache or streamed, and packed into rows."""
