"""S3 and the other `pyarrow.fs` stores, behind paths that work much as local ones do."""
