# reward − mean within each group, so that a small difference stays small.
scale: none
