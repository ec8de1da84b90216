"""Models that teach: outside ones, their embeddings, probes, distillation and pseudo-labels."""
