"""`prepare` against its peers, and at scale."""
