"""BatchNorm folding is in folding/batch_norm.py."""
