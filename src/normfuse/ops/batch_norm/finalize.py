from normfuse.ops.finalize import BatchNormStatistics as BatchNormStatistics
