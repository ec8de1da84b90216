"""Pictures for the notebooks: matplotlib figures to be a cell's value, or `show_` functions that display several."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
