"""Pickles of earlier releases name `finalize.BatchNormStatistics` in this package."""
