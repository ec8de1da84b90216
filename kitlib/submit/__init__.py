"""The offline run: workers, the deadline, and your own post-processing. It needs neither torch nor timm."""
