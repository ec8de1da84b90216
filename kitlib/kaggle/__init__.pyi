from .kernels import how_to_submit as how_to_submit
from .kernels import save_runtime as save_runtime
from .kernels import stage_submission as stage_submission
from .publishing import publish as publish
from .staging import stage as stage
