# @package _global_
# search_qa on public questions, with a Wikipedia server of your own: set task.retriever.url.
defaults: [search_qa, _self_]
task:
  presets: { model: qwen2_5_3b }
  data: RUC-NLPIR/FlashRAG_datasets:hotpotqa:train
  benchmarks: all
  retriever: { kind: remote }
