"""From files to rows: CSV, JSON, Parquet and the hub."""
