"""The bird/no-bird model, which turns a recording's weak label into a probability every five seconds."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
