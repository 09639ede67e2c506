"""Every branch on devices, processes and backends."""
