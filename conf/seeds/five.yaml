# @package _global_
seeds: [42, 43, 44, 45, 46]
