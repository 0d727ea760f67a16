"""Users' recordings and manifests, checked and turned into batches."""
