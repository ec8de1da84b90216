from .kernels import stage_submission as stage_submission
from .publishing import publish as publish
from .staging import stage as stage
