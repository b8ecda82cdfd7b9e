# reward − mean within each group, divided by the SD of the whole batch.
scale: batch
