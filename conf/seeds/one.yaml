# @package _global_
seeds: [42]
