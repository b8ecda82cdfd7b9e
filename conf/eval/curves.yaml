# Learning curves: every tenth step too, on 500 questions a benchmark.
every: 10
intermediate_limit: 500
compress_intermediate: true
